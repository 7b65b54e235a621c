"""Index arithmetic, padding and broadcasts. Scalars stay int32 even when JAX's default is 64 bits."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.primitives.layouts import Layout


def divide(x: jax.Array, divisor: int) -> tuple[jax.Array, jax.Array]:
    """`divmod` of a scalar that is not negative, which saves the sign corrections of `//` and `%`."""
    return lax.div(x, jnp.int32(divisor)), lax.rem(x, jnp.int32(divisor))


def fori_loop[T](start: int, stop: jax.Array | int, body: Callable[[jax.Array, T], T], carry: T) -> T:
    """`lax.fori_loop` with an int32 counter."""
    return lax.fori_loop(jnp.int32(start), stop, body, carry)


def padded(x: jax.Array, *multiples: int) -> jax.Array:
    """`x` with zeros to make its last axes multiples of these."""
    spare = [-size % multiple for size, multiple in zip(x.shape[-len(multiples) :], multiples, strict=True)]
    return jnp.pad(x, [(0, 0)] * (x.ndim - len(spare)) + [(0, s) for s in spare]) if any(spare) else x


def iota(shape: tuple[int, ...], axis: int, layout: Layout) -> jax.Array:
    """Each element's index along `axis`."""
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout)


def broadcast_rows(values: jax.Array, like: jax.Array) -> jax.Array:
    """A value for each row, broadcast to the shape of `like`."""
    return lax.broadcast_in_dim(values, like.shape, (0,))


def broadcast_along(x: jax.Array, shape: tuple[int, ...], axis: int, layout: Layout) -> jax.Array:
    """A block that has the vector `x` along `axis`. Mosaic must be told a broadcast's layout at once."""
    return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, (axis,)), layout)
