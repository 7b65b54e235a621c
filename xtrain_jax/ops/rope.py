"""Rotary position embeddings."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.hijax import ShapedArray
from jaxtyping import Array, Float, Real

from pallas_kernels.formulas import angles
from pallas_kernels.formulas.angles import Rotation
from pallas_kernels.formulas.dtypes import accumulation_dtype
from pallas_kernels.rowwise import rope as kernels
from xtrain_jax.dispatch.checks import broadcasts_to, constant, wide_dtype
from xtrain_jax.dispatch.op import Args, Arrays, ShardingRule
from xtrain_jax.dispatch.primitive import apply
from xtrain_jax.dispatch.rowwise import RowOp

type Pairing = Literal["half", "interleaved", "interleaved_to_half"]
type Frequencies = jax.Array | np.ndarray | Sequence[float]

# Whether a pair's elements are adjacent as they are read, and as they are written.
_ADJACENT = {"half": (False, False), "interleaved": (True, True), "interleaved_to_half": (True, False)}


@dataclasses.dataclass(frozen=True)
class Rope(RowOp):
    """Takes the heads, a position for each token, and the table of `angles`.

    With `kv_heads`, one array of heads is split into q, k and v, or those three are concatenated.
    """

    row_rank = 2
    first_weight = -1

    rotation: Rotation
    kv_heads: int | None

    @property
    def name(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return ("rope_qkv" if self.kv_heads else "rope") + " backward" * self.rotation.backwards

    def _counts(self, sources: Sequence[jax.Array]) -> list[int]:
        heads = sum(x.shape[-2] for x in sources)
        return [heads - 2 * self.kv_heads, self.kv_heads, self.kv_heads] if self.kv_heads else [heads]

    def reference(self, *args: jax.Array) -> Arrays:
        *sources, positions, table = args
        rotation, pairs = self.rotation, table.shape[1]
        rows = [lax.broadcast_to_rank(row, sources[0].ndim) for row in table]
        # Without the barrier, XLA's CPU back end recomputes these in each fusion that uses them.
        cos, sin = lax.optimization_barrier(rotation.cos_sin(positions[..., None, None], rows))

        def rotate(x: jax.Array) -> jax.Array:
            before, part, after = jnp.split(x, (rotation.offset, rotation.offset + 2 * pairs), axis=-1)
            halves = (part[..., ::2], part[..., 1::2]) if rotation.reads_adjacent else jnp.split(part, 2, -1)
            a, b = angles.rotate(halves[0], halves[1], cos, sin)
            middle = [jnp.stack([a, b], -1).reshape(part.shape)] if rotation.writes_adjacent else [a, b]
            return jnp.concatenate([before, *middle, after], -1)

        groups = sources if len(sources) > 1 else lax.split(sources[0], self._counts(sources), positions.ndim)
        results = (*map(rotate, groups[:2]), *groups[2:])
        return (jnp.concatenate(results, -2),) if len(sources) > 1 else results

    def kernel(self, *args: jax.Array) -> Sequence[jax.Array]:
        *sources, positions, table = args
        return kernels.rope(sources, positions, table, self.rotation, counts=self._counts(sources))

    def bwd(self, args: Args, residuals: Args, cotangents: Args, wanted: Sequence[bool]) -> Sequence[Any]:
        """The inverse rotation. Learned positions and frequencies get gradients from the reference."""
        *sources, positions, table = args
        gradients = apply(Rope(self.rotation.inverse(), self.kv_heads), *cotangents, positions, table)
        if not any(wanted[-2:]):
            return *gradients, None, None
        _, pull_back = jax.vjp(functools.partial(self.reference, *sources), positions, table)
        return *gradients, *pull_back(cotangents)

    def sharding_rule(self, *avals: ShapedArray) -> ShardingRule:
        *sources, positions, _ = avals
        tokens = tuple(range(positions.ndim))
        heads = (*tokens, None if self.kv_heads else "heads", None)
        results = 3 if self.kv_heads and len(sources) == 1 else 1
        return ShardingRule([*[heads] * len(sources), tokens, (None, None)], [heads] * results)


def default_frequencies(theta: float, rotary_dim: int) -> np.ndarray:
    if not 0 < theta < math.inf:
        raise ValueError(f"theta must be positive and finite; got {theta}.")
    return theta ** (-np.arange(0, rotary_dim, 2) / rotary_dim)


def check_heads(op: str, x: jax.Array, positions: jax.Array, kv_heads: int | None) -> None:
    if x.ndim < 3:
        raise ValueError(
            f"{op}: x must be [..., seq, heads, dim]; got {x.shape}. For one head, pass x[..., None, :]."
        )
    tokens = x.shape[:-2]
    if not broadcasts_to(positions.shape, tokens):
        raise ValueError(
            f"{op}: positions must broadcast to {tokens}, as x is {x.shape}; got {positions.shape}."
        )
    if not jnp.isdtype(positions.dtype, ("integral", "real floating")):
        raise TypeError(f"{op}: positions must be integers or floats; got {positions.dtype}.")
    if kv_heads is not None and not 0 < 2 * kv_heads < x.shape[-2]:
        raise ValueError(
            f"{op}: the {x.shape[-2]} heads of qkv {x.shape} must hold q's and twice kv_heads, "
            f"at least one of each; got kv_heads={kv_heads}."
        )


@functools.partial(jax.jit, static_argnums=range(3, 9))
def _rope(
    x: jax.Array,
    positions: jax.Array,
    traced: jax.Array | None,
    fixed: tuple[float, ...] | None,
    theta: float,
    pairing: Pairing,
    rotary_dim: int | None,
    offset: int,
    kv_heads: int | None,
) -> Arrays:
    op = "rope" if kv_heads is None else "rope_qkv"
    positions = jnp.asarray(positions)
    check_heads(op, x, positions, kv_heads)
    if pairing not in _ADJACENT:
        raise ValueError(f"{op}: pairing must be one of {', '.join(map(repr, _ADJACENT))}; got {pairing!r}.")
    given, dim = traced if fixed is None else fixed, x.shape[-1]
    if rotary_dim is None:
        rotary_dim = dim - offset if given is None else 2 * len(given)
    if rotary_dim % 2 or not 0 <= offset <= offset + rotary_dim <= dim:
        raise ValueError(
            f"{op}: rotary_dim must be even, and x[..., offset:offset + rotary_dim] must lie within the "
            f"head of {dim}; got offset={offset} and rotary_dim={rotary_dim}."
        )
    if given is not None and 2 * len(given) != rotary_dim:
        raise ValueError(
            f"{op}: rotary_dim={rotary_dim} needs {rotary_dim // 2} frequencies; got {len(given)}."
        )

    angle_dtype = wide_dtype(op, x=x)
    if traced is not None:
        table = angles.split(traced.astype(accumulation_dtype(traced.dtype, angle_dtype))).astype(angle_dtype)
    else:
        default = default_frequencies(theta, rotary_dim)
        table = jnp.asarray(angles.split_constant(default if fixed is None else np.array(fixed)), angle_dtype)
    if positions.dtype.itemsize < 4:
        positions = positions.astype(jnp.int32 if jnp.isdtype(positions.dtype, "integral") else jnp.float32)
    rope = Rope(Rotation(offset, *_ADJACENT[pairing]), kv_heads)
    return apply(rope, x, jnp.broadcast_to(positions, x.shape[:-2]), table)


def _split_frequencies(
    theta: float, frequencies: Frequencies | None
) -> tuple[jax.Array | None, tuple[float, ...] | None, float]:
    """Traced frequencies, fixed ones (which `jit` would round, were they an argument), and `theta`."""
    theta = constant("theta", theta, "To vary it, pass frequencies=theta ** (-jnp.arange(pairs) / pairs).")
    if frequencies is not None and np.ndim(frequencies) != 1:
        raise ValueError(f"frequencies must be a vector, one for each pair; got {np.shape(frequencies)}.")
    if frequencies is None or isinstance(frequencies, jax.Array):
        return frequencies, None, theta
    return None, tuple(map(float, frequencies)), theta


def rope(
    x: Float[Array, "*batch seq heads dim"],
    positions: Real[Array, "*#batch seq"],
    *,
    theta: float = 10000.0,
    pairing: Pairing = "half",
    rotary_dim: int | None = None,
    offset: int = 0,
    frequencies: Frequencies | None = None,
) -> Float[Array, "*batch seq heads dim"]:
    """Rotates pair j of `x[..., offset:offset + rotary_dim]` by `position · theta^(−2j / rotary_dim)`.

    The rest of the head keeps its bits. Angles are good to float32's precision at any position that a
    model will meet, with `jax_enable_x64` on or off.

    Args:
      positions: integers or floats that broadcast to `x.shape[:-2]`.
      pairing: where pair j lies in the slice. `"half"` is `(j, rotary_dim / 2 + j)`, as in transformers'
        Llama. `"interleaved"` is `(2j, 2j + 1)`, as in GPT-J. `"interleaved_to_half"` reads the second
        and writes the first, as in DeepSeek.
      rotary_dim: by default, twice the number of `frequencies`, or else all of the head from `offset` on.
      frequencies: radians per position for each pair, in place of `theta`. NumPy float64 keeps its
        precision. A JAX array may be traced and differentiated.

    >>> [round(y, 3) for y in rope(jnp.array([[[1.0, 0.0]]]), jnp.array([257])).ravel().tolist()]
    [0.819, -0.573]
    """
    return _rope(x, positions, *_split_frequencies(theta, frequencies), pairing, rotary_dim, offset, None)[0]


def rope_qkv(
    qkv: Float[Array, "*batch seq heads dim"],
    positions: Real[Array, "*#batch seq"],
    *,
    kv_heads: int,
    theta: float = 10000.0,
    pairing: Pairing = "half",
    rotary_dim: int | None = None,
    offset: int = 0,
    frequencies: Frequencies | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`(rope(q), rope(k), v)`, where the heads of `qkv` are q's, then `kv_heads` of k and of v.

    This takes the output of one fused QKV projection in one pass, forward and backward. Slicing it for `rope`
    would copy each slice first.
    """
    spectrum = _split_frequencies(theta, frequencies)
    q, k, v = _rope(qkv, positions, *spectrum, pairing, rotary_dim, offset, kv_heads)
    return q, k, v
