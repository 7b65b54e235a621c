"""The shape of a Llama-family transformer."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Any, Literal, get_args

import numpy as np

type Scoring = Literal["softmax", "sigmoid"]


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


def check_choice(experts: int, top_k: int, scoring: str) -> None:
    if scoring not in get_args(Scoring.__value__):
        raise ValueError(f'scoring must be "softmax" or "sigmoid"; got {scoring!r}.')
    if not 1 <= top_k <= experts:
        raise ValueError(f"top_k must be from 1 to the number of experts, {experts}; got {top_k}.")


def checked_ids(name: str, ids: Any, vocab_size: int) -> np.ndarray:
    """Token ids on the host as int32, after refusing any that is not in the vocabulary."""
    ids = np.asarray(list(ids) if isinstance(ids, bytes | set | frozenset) else ids)
    wanted = f"{name} must hold token ids from 0 to {vocab_size - 1}"
    if ids.size and not np.issubdtype(ids.dtype, np.integer):
        raise ValueError(f"{wanted}; got {ids.item(0)!r:.40}. Turn text into ids with the model's tokenizer.")
    if (outside := ids[(ids < 0) | (ids >= vocab_size)]).size:
        raise ValueError(f"{wanted}; got {outside[0]}. Use the tokenizer that came with the model.")
    return ids.astype(np.int32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """Llama 3's RoPE scaling, which depends on a pair's full rotations in `original_context` positions.

    The frequency of a pair that makes fewer than `low_turns` (`low_freq_factor` in transformers) is divided
    by `factor`. That of one that makes more than `high_turns` is unchanged. Those between are interpolated.
    """

    factor: float
    low_turns: float
    high_turns: float
    original_context: int

    def __post_init__(self) -> None:
        require_counts(self, "original_context")
        require_positive(self, "factor", "low_turns", "high_turns")
        if self.low_turns >= self.high_turns:
            raise ValueError(
                f"low_turns must be below high_turns; got {self.low_turns} and {self.high_turns}."
            )

    def frequencies(self, theta: float, head_dim: int) -> np.ndarray:
        """Radians per position for each pair, in float64."""
        plain = theta ** (-np.arange(0, head_dim, 2) / head_dim)
        rotations = plain * self.original_context / (2 * np.pi)
        return plain * np.interp(rotations, [self.low_turns, self.high_turns], [1 / self.factor, 1])


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpertConfig:
    """A mixture of `count` SwiGLU experts in place of a layer's MLP, of which each token takes `top_k`.

    Attributes:
      mlp_width: of one expert.
      scoring, normalize: as for `top_k_router`.
      balance: the weight of the load-balancing loss in training.
      dense_layers: the layers, counted from 0, that keep a plain MLP.
    """

    count: int
    top_k: int
    mlp_width: int
    scoring: Scoring = "softmax"
    normalize: bool = True
    balance: float = 0.001
    dense_layers: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        require_counts(self, "count", "top_k", "mlp_width")
        check_choice(self.count, self.top_k, self.scoring)
        if not 0 <= self.balance < math.inf:
            raise ValueError(f"balance must be a finite number of at least 0; got {self.balance!r}.")
        object.__setattr__(self, "dense_layers", tuple(sorted(set(self.dense_layers))))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Hashable, so it can be a static argument of `jax.jit`.

    Attributes:
      width: the size of a token's vector between layers.
      kv_heads: the heads of keys and values. Each serves `heads // kv_heads` query heads.
      mlp_width: the size of each of SwiGLU's two halves.
      qk_norm: an RMSNorm on each head of the queries and keys, before RoPE, as in Qwen3.
      qkv_bias: a bias on the queries, keys and values, as in Qwen2.
      out_bias: a bias on attention's output.
      mlp_bias: a bias on each of the MLP's projections.
      tied_head: the logits come from the embedding table, not from a table of their own.
      context: the most tokens that the model was made to read at once, or None if that is not known.
      stop_tokens: the ids with which the model ends a text.
      experts: makes the layers mixtures of experts, which have no biases.
      source_files: the config.json and generation_config.json that this was loaded from, whose other settings
        `save_pretrained` passes on. `dataclasses.replace` keeps them, but they are no field: equality, the
        hash and `dataclasses.asdict` ignore them.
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
    out_bias: bool = False
    mlp_bias: bool = False
    tied_head: bool = True
    rope_theta: float = 10000.0
    rope_scaling: RopeScaling | None = None
    norm_eps: float = 1e-5
    context: int | None = None
    stop_tokens: tuple[int, ...] = ()
    experts: ExpertConfig | None = None
    source_files: dataclasses.InitVar[Mapping[str, Any] | None] = None

    def __post_init__(self, source_files: Mapping[str, Any] | None) -> None:
        object.__setattr__(self, "source_files", source_files)
        require_counts(self, "vocab_size", "width", "layers", "heads", "kv_heads", "head_dim", "mlp_width")
        require_positive(self, "rope_theta", "norm_eps")
        if self.context is not None:
            require_counts(self, "context")
        object.__setattr__(self, "stop_tokens", tuple(self.stop_tokens))  # a list would not hash
        if self.heads % self.kv_heads:
            raise ValueError(f"heads must be a multiple of kv_heads; got {self.heads} and {self.kv_heads}.")
        if self.head_dim % 2:
            raise ValueError(f"head_dim must be even, because RoPE rotates pairs; got {self.head_dim}.")
        if self.experts and not set(self.experts.dense_layers) <= set(range(self.layers)):
            raise ValueError(
                f"experts.dense_layers must be from 0 to {self.layers - 1}; got {self.experts.dense_layers}."
            )

    def experts_of(self, layer: int) -> ExpertConfig | None:
        """None if layer number `layer` has a plain MLP."""
        return None if self.experts is None or layer in self.experts.dense_layers else self.experts
