"""Rotary position embeddings."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Real

from pallas_kernels import angles
from xtrain_jax.ops.op import Arrays, Op
from xtrain_jax.ops.rowwise import float_dtype
from xtrain_jax.ops.rules import apply

type Pairing = Literal["half", "interleaved", "interleaved_to_half"]
type Frequencies = jax.Array | np.ndarray | Sequence[float]

# Whether pairs are adjacent as they are read, and as they are written.
_INTERLEAVED = {"half": (False, False), "interleaved": (True, True), "interleaved_to_half": (True, False)}


@dataclasses.dataclass(frozen=True)
class Rope(Op):
    name = "rope"
    interleaved: tuple[bool, bool]
    offset: int
    kv_heads: int

    def plain(self, *args: jax.Array) -> Arrays:
        x, positions, table = args
        pairs = table.shape[1]
        angle = angles.angle(
            positions[..., None, None], *(jnp.expand_dims(row, range(x.ndim - 1)) for row in table)
        )
        cos, sin = jnp.cos(angle), jnp.sin(angle)

        def turn(x: jax.Array) -> jax.Array:
            before, part, after = jnp.split(x, (self.offset, self.offset + 2 * pairs), axis=-1)
            a, b = (part[..., ::2], part[..., 1::2]) if self.interleaved[0] else jnp.split(part, 2, axis=-1)
            turned = jnp.stack([a * cos - b * sin, b * cos + a * sin], -1 if self.interleaved[1] else -2)
            return jnp.concatenate([before, turned.reshape(part.shape).astype(x.dtype), after], -1)

        if not self.kv_heads:
            return (turn(x),)
        q, k, v = jnp.split(x, (x.shape[-2] - 2 * self.kv_heads, x.shape[-2] - self.kv_heads), axis=-2)
        return turn(q), turn(k), v


@functools.partial(jax.jit, static_argnums=range(3, 9))
def _rope(
    x: jax.Array,
    positions: jax.Array,
    traced: jax.Array | None,
    constant: tuple[float, ...] | None,
    theta: float,
    pairing: Pairing,
    rotary_dim: int | None,
    offset: int,
    kv_heads: int,
) -> Arrays:
    wide = jnp.promote_types(float_dtype("rope", x=x), jnp.float32)
    given = traced if constant is None else constant
    if rotary_dim is None:
        rotary_dim = x.shape[-1] - offset if given is None else 2 * len(given)
    if traced is not None:
        table = angles.split(traced.astype(wide))
    else:
        default = theta ** (-np.arange(0, rotary_dim, 2) / rotary_dim)
        table = jnp.asarray(angles.split_constant(default if constant is None else np.array(constant)), wide)
    positions = jnp.broadcast_to(positions, x.shape[:-2])
    return apply(Rope(_INTERLEAVED[pairing], offset, kv_heads), x, positions, table)


def _by_kind(frequencies: Frequencies | None) -> tuple[jax.Array | None, tuple[float, ...] | None]:
    if frequencies is None or isinstance(frequencies, jax.Array):
        return frequencies, None
    return None, tuple(np.asarray(frequencies, np.float64).tolist())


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
    """Turns pair j of `x[..., offset:offset + rotary_dim]` by `position · theta^(−2j / rotary_dim)`.

    `frequencies`, `[rotary_dim / 2]` in radians per position, replaces `theta`. Give NumPy float64.
    """
    return _rope(x, positions, *_by_kind(frequencies), theta, pairing, rotary_dim, offset, 0)[0]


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
    """`(rope(q), rope(k), v)` in one pass, where the heads of `qkv` are those of q, then k, then v."""
    q, k, v = _rope(qkv, positions, *_by_kind(frequencies), theta, pairing, rotary_dim, offset, kv_heads)
    return q, k, v
