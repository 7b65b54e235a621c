"""How a model is trained, and the presets that pair a model with settings that suit it."""

import dataclasses
import math
from typing import NamedTuple

from xtrain_jax.models.config import ModelConfig, require_counts, require_positive


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Everything but the model and the text that decides a run's result.

    Attributes:
      batch_size: sequences a step.
      seq_len: tokens a sequence.
      learning_rate: the schedule's peak.
      eval_every: steps between measurements of the held-out loss. The last step has one too.
      seed: decides the first weights and the order of the data.
    """

    steps: int
    batch_size: int
    seq_len: int
    learning_rate: float
    weight_decay: float = 0.1
    max_grad_norm: float = 1.0
    eval_every: int = 100
    seed: int = 0

    def __post_init__(self) -> None:
        require_counts(self, "steps", "batch_size", "seq_len", "eval_every")
        require_positive(self, "learning_rate", "max_grad_norm")
        if not 0 <= self.weight_decay < math.inf:
            raise ValueError(
                f"weight_decay must be a finite number of at least 0; got {self.weight_decay!r}."
            )
        for name in ("steps", "seed"):
            if not 0 <= getattr(self, name) < 2**31:
                raise ValueError(f"{name} must be from 0 to {2**31 - 1}; got {getattr(self, name)!r}.")


class Preset(NamedTuple):
    model: ModelConfig
    settings: Settings


PRESETS = {
    "tiny": Preset(
        ModelConfig(vocab_size=256, width=128, layers=2, heads=2, kv_heads=1, head_dim=64, mlp_width=384),
        Settings(steps=1400, batch_size=8, seq_len=128, learning_rate=4e-3),
    ),
    "small": Preset(
        ModelConfig(vocab_size=256, width=256, layers=4, heads=4, kv_heads=2, head_dim=64, mlp_width=768),
        Settings(steps=800, batch_size=32, seq_len=256, learning_rate=2e-3),
    ),
    "smol-135m": Preset(
        ModelConfig(vocab_size=49152, width=576, layers=30, heads=9, kv_heads=3, head_dim=64, mlp_width=1536),
        Settings(steps=1000, batch_size=16, seq_len=2048, learning_rate=1e-3),
    ),
    "qwen3-0.6b": Preset(
        ModelConfig(
            vocab_size=151936,
            width=1024,
            layers=28,
            heads=16,
            kv_heads=8,
            head_dim=128,
            mlp_width=3072,
            qk_norm=True,
        ),
        Settings(steps=1000, batch_size=8, seq_len=2048, learning_rate=5e-4),
    ),
    "llama-1b": Preset(
        ModelConfig(
            vocab_size=128256, width=2048, layers=16, heads=32, kv_heads=8, head_dim=64, mlp_width=8192
        ),
        Settings(steps=1000, batch_size=8, seq_len=2048, learning_rate=3e-4),
    ),
}


def preset(name: str) -> Preset:
    if name not in PRESETS:
        raise ValueError(f"model must be one of {', '.join(PRESETS)}; got {name!r}.")
    return PRESETS[name]
