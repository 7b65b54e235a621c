"""Gated DeltaNet, the linear attention of Qwen3.5 and Qwen3-Next."""

import dataclasses
import math
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from pallas_kernels.delta.chunks import MAX_HEAD_SIZE
from pallas_kernels.formulas.dtypes import accumulation_dtype
from xtrain_jax.dispatch.routing import auto_unless
from xtrain_jax.models.recurrent import MixerInputs, MixerWidths, RecurrentMixer
from xtrain_jax.models.validation import require_counts
from xtrain_jax.ops.delta.api import gated_delta_rule
from xtrain_jax.ops.delta.conv import causal_conv
from xtrain_jax.ops.matmul import matmul
from xtrain_jax.ops.norm import gated_rms_norm

type DeltaNetState = tuple[Float[Array, "batch taps qkv"], Float[Array, "*batch heads key_dim value_dim"]]


def _decay_and_beta(weights: dict[str, jax.Array], x: jax.Array) -> tuple[jax.Array, jax.Array]:
    wide = accumulation_dtype(x.dtype)
    b, a = jnp.split(matmul(x, weights["gates"], transpose_b=True, preferred_element_type=wide), 2, -1)
    a_log, dt_bias = (lax.broadcast_to_rank(weights[n].astype(wide), a.ndim) for n in ("a_log", "dt_bias"))
    return -jnp.exp(a_log) * jax.nn.softplus(a + dt_bias), jax.nn.sigmoid(b)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(RecurrentMixer):
    """A token mixer: `causal_conv`, `gated_delta_rule` on unit queries and keys, and `gated_rms_norm`.

    With `b, a = x @ gates.T`, beta is `sigmoid(b)` and the log decay `−exp(a_log) · softplus(a + dt_bias)`.
    Errors in those compound from token to token, so `gates` is never quantised.

    Attributes:
      key_heads: the heads of queries and keys. Each serves `heads // key_heads` heads of values.
      conv_width: how many tokens the convolution reads, the current one included.
    """

    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    conv_width: int = 4

    def __post_init__(self) -> None:
        require_counts(self, "key_heads", "heads", "key_dim", "value_dim", "conv_width")
        if self.heads % self.key_heads:
            raise ValueError(f"heads must be a multiple of key_heads; got {self.heads} and {self.key_heads}.")

    @property
    def widths(self) -> MixerWidths:
        values = self.heads * self.value_dim
        return MixerWidths(2 * self.key_heads * self.key_dim + values, values, gated=True)

    def init(self, key: PRNGKeyArray, width: int) -> dict[str, jax.Array]:
        """The decays start as in Mamba-2, so that the heads remember from about one token to a thousand."""
        keys, bound = iter(jax.random.split(key, 4)), self.conv_width**-0.5

        def uniform(low: float, high: float, *shape: int) -> jax.Array:
            return jax.random.uniform(next(keys), shape, jnp.float32, low, high)

        dt = jnp.exp(uniform(math.log(1e-3), math.log(0.1), self.heads))
        return dict(
            conv=uniform(-bound, bound, self.conv_width, self.widths.qkv),
            gates=uniform(-(width**-0.5), width**-0.5, 2 * self.heads, width),
            a_log=jnp.log(uniform(1, 16, self.heads)),
            dt_bias=jnp.log(jnp.expm1(dt)),
            norm=jnp.ones(self.value_dim, jnp.float32),
        )

    def empty_state(self, batch: int, dtype: DTypeLike) -> DeltaNetState:
        return (
            jnp.zeros((batch, self.conv_width - 1, self.widths.qkv), dtype),
            jnp.zeros((batch, self.heads, self.key_dim, self.value_dim), accumulation_dtype(dtype)),
        )

    def mix(
        self, weights: dict[str, jax.Array], inputs: MixerInputs, state: DeltaNetState | None
    ) -> tuple[jax.Array, DeltaNetState]:
        (x, qkv, gate, segment_ids, lengths, eps), (recent, memory) = inputs, state or (None, None)
        assert gate is not None
        g, beta = _decay_and_beta(weights, x)
        extent: Any = dict(segment_ids=segment_ids, lengths=lengths)
        keys = self.key_heads * self.key_dim
        (q, k, v), recent = causal_conv(
            qkv, weights["conv"], initial_state=recent, split=(keys, 2 * keys), dtype=x.dtype, **extent
        )
        q, k = (y.reshape(*x.shape[:-1], self.key_heads, self.key_dim) for y in (q, k))
        v = v.reshape(*x.shape[:-1], self.heads, self.value_dim)
        with self._rule_setting(v):
            y, memory = gated_delta_rule(q, k, v, g, beta, initial_state=memory, normalize_qk=True, **extent)
        y = gated_rms_norm(y, gate.reshape(y.shape), weights["norm"], eps=eps, dtype=x.dtype)
        return lax.collapse(y, -2), (recent, memory)

    def _rule_setting(self, v: jax.Array) -> AbstractContextManager[None]:
        fits = max(self.key_dim, self.value_dim) <= MAX_HEAD_SIZE
        return auto_unless(fits and (v.dtype.itemsize == 2 or v.shape[-3] == 1))
