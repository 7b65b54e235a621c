"""The global norm of a pytree, and clipping by it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


@jax.jit
def global_norm(tree: Any) -> jax.Array:
    """The root of the sum of the squares of all leaves' elements, summed in at least float32."""
    leaves = jax.tree.leaves(tree)
    wide = jnp.result_type(jnp.float32, *leaves)
    return jnp.sqrt(sum((jnp.sum(jnp.square(x.astype(wide))) for x in leaves), jnp.zeros((), wide)))


@jax.jit
def clip_by_global_norm(tree: Any, max_norm: ArrayLike, *, pre_scale: ArrayLike = 1.0) -> tuple[Any, jax.Array]:
    """`pre_scale * tree`, scaled down to a global norm of at most `max_norm`; and its norm before that."""
    norm = jnp.abs(pre_scale) * global_norm(tree)
    factor = pre_scale * jnp.where(norm > max_norm, max_norm / norm, 1)
    return jax.tree.map(lambda x: (x * factor).astype(x.dtype), tree), norm
