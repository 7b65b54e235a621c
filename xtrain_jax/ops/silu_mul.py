"""The gate of a SwiGLU layer."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from xtrain_jax.ops.op import Arrays, Op
from xtrain_jax.ops.rowwise import as_floats, float_dtype
from xtrain_jax.ops.rules import apply


@dataclasses.dataclass(frozen=True)
class SiluMul(Op):
    name = "silu_mul"
    joined: bool
    dtype: jnp.dtype

    def plain(self, *args: jax.Array) -> Arrays:
        args = (*jnp.split(args[0], 2, axis=-1), *args[1:]) if self.joined else args
        gate, up, *residual = (x.astype(jnp.promote_types(self.dtype, jnp.float32)) for x in args)
        return (sum(residual, jax.nn.silu(gate) * up).astype(self.dtype),)


@jax.jit
def silu_mul(
    gate: Float[Array, "..."],
    up: Float[Array, "..."] | None = None,
    residual: Float[Array, "..."] | None = None,
) -> Float[Array, "..."]:
    """`gate · sigmoid(gate) · up`, plus `residual` if there is one, in at least float32 and rounded once.

    Without `up`, the first argument is `[..., 2f]`, as one product gives it: the gate, then `up`.
    """
    shape = gate.shape
    if up is None:
        if not shape or shape[-1] % 2:
            raise ValueError(
                f"silu_mul: without up, gate holds both halves, so its last axis must be even; got {shape}."
            )
        shape = (*shape[:-1], shape[-1] // 2)
    for name, x in dict(up=up, residual=residual).items():
        if x is not None and x.shape != shape:
            raise ValueError(f"silu_mul: {name} must have the gate's shape, {shape}; got {x.shape}.")
    dtype = float_dtype("silu_mul", gate=gate, up=up, residual=residual)
    return apply(SiluMul(up is None, dtype), *as_floats(dtype, gate, up, residual))[0]
