"""Division and loops on a kernel's scalars, which stay int32 even when JAX's default is 64 bits."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax


def divide(x: jax.Array, divisor: int) -> tuple[jax.Array, jax.Array]:
    """`divmod` of a scalar that is not negative, which spares the sign corrections of `//` and `%`."""
    return lax.div(x, jnp.int32(divisor)), lax.rem(x, jnp.int32(divisor))


def repeat[T](start: int, stop: jax.Array | int, body: Callable[[jax.Array, T], T], carry: T) -> T:
    return lax.fori_loop(jnp.int32(start), stop, body, carry)
