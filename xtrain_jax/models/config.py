"""The shape of a Llama-family transformer."""

import dataclasses
import math
import numbers
from typing import Any


def require_counts(settings: Any, *names: str) -> None:
    """Refuses any of the named fields that is not a whole number of at least 1."""
    for name in names:
        value = getattr(settings, name)
        if not isinstance(value, numbers.Integral) or value < 1:
            raise ValueError(f"{name} must be a whole number of at least 1; got {value!r}.")


def require_positive(settings: Any, *names: str) -> None:
    """Refuses any of the named fields that is not a finite number above 0."""
    for name in names:
        value = getattr(settings, name)
        if not 0 < value < math.inf:
            raise ValueError(f"{name} must be a finite number above 0; got {value!r}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Hashable, so it can be a static argument of `jax.jit`.

    Attributes:
      width: the size of a token's vector between layers.
      kv_heads: the heads of keys and values. Each serves `heads // kv_heads` query heads.
      mlp_width: the size of each of SwiGLU's two halves.
      qk_norm: an RMSNorm on each head of the queries and keys, before RoPE, as in Qwen3.
      qkv_bias: a bias on the queries, keys and values, as in Qwen2.
      tied_head: the logits come from the embedding table, not from a table of their own.
    """

    vocab_size: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    qk_norm: bool = False
    qkv_bias: bool = False
    tied_head: bool = True
    rope_theta: float = 10000.0
    norm_eps: float = 1e-5

    def __post_init__(self) -> None:
        require_counts(self, "vocab_size", "width", "layers", "heads", "kv_heads", "head_dim", "mlp_width")
        require_positive(self, "rope_theta", "norm_eps")
        if self.heads % self.kv_heads:
            raise ValueError(f"heads must be a multiple of kv_heads; got {self.heads} and {self.kv_heads}.")
        if self.head_dim % 2:
            raise ValueError(f"head_dim must be even, because RoPE turns pairs; got {self.head_dim}.")
