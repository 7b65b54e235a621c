"""The AdamW update, as a rule for multi-tensor apply: each array is read once and written once.

A 16-bit parameter is rounded stochastically, without bias, by counter-based random bits.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels.formulas.elementwise import ElementIndex, ElementwiseRule, RuleResult, scaled


class Coefficients(NamedTuple):
    """What one step's elements share. `1 − b` is given apart from `b`, in which its digits are lost."""

    grad_scale: Any
    b1: Any
    one_minus_b1: Any
    b2: Any
    one_minus_b2: Any
    mu_correction: Any
    nu_correction: Any
    eps: Any
    learning_rate: Any
    weight_decay: Any
    skip: Any


def noise(*counters: jax.Array) -> jax.Array:
    """32 bits that look random, from uint32 counters. Put an array last: each is mixed into the next."""
    bits = jnp.uint32(0x9E3779B9)
    for counter in counters:
        bits = bits + counter
        for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # MurmurHash3's finaliser
            bits = (bits ^ (bits >> shift)) * np.uint32(multiplier)
        bits = bits ^ (bits >> 16)
    return bits


def round_stochastically(x: jax.Array, dtype: DTypeLike, bits: jax.Array) -> jax.Array:
    """One of the two values of `dtype` around the float32 `x`, the nearer the likelier, still as float32.

    A value that `dtype` holds exactly stays as it is. The derivative is 1, as for a cast.
    """
    info = jnp.finfo(dtype)
    dropped = np.uint32((1 << (23 - info.nmant)) - 1)
    lifted = x
    if info.minexp > jnp.finfo(jnp.float32).minexp:
        # Subnormals are spaced like the smallest normal numbers, so they are rounded among those.
        tiny = np.float32(info.tiny)
        lifted = jnp.where(jnp.abs(x) < tiny, jnp.where(x < 0, x - tiny, x + tiny), x)
    exact = lax.bitcast_convert_type(lifted, jnp.uint32)
    rounded = (exact + (bits & dropped)) & ~dropped
    change = lax.bitcast_convert_type(rounded, jnp.float32) - lax.bitcast_convert_type(exact, jnp.float32)
    return jnp.where(jnp.abs(x) < jnp.inf, x + change, x)


@dataclasses.dataclass(frozen=True)
class AdamWRule(ElementwiseRule):
    """`(mu, nu, param, grad)` to `(mu, nu, param)`, computed in the dtype of the moments.

    Its tables are the stacked `Coefficients`, the step as uint32[1], each leaf's number, and 1 if it decays.

    Attributes:
      gives_update: the third result is the change of the parameter, and the parameter is left as it is.
      copy_dtype: a fourth result is the new parameter in this dtype.
      sums_squares: the terms are the squares of the scaled gradient.
    """

    name = "adamw"
    gives_update: bool
    copy_dtype: jnp.dtype | None
    sums_squares: bool

    @property
    def overwrites(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        return 2 if self.gives_update else 3

    def __call__(self, place: ElementIndex, tables: Sequence[Any], *arrays: jax.Array) -> RuleResult:
        old_mu, old_nu, param, grad = arrays
        table, step, numbers, decays = tables
        acc_dtype, dtype = old_mu.dtype, param.dtype
        given = Coefficients._make(table[i] for i in range(len(Coefficients._fields)))
        c = Coefficients._make(x.astype(acc_dtype) for x in given)

        scaled_grad = scaled(grad.astype(acc_dtype) if acc_dtype == jnp.float64 else grad, given.grad_scale)
        g, p = scaled_grad.astype(acc_dtype), param.astype(acc_dtype)
        skip = jnp.broadcast_to(c.skip, p.shape) != 0
        # The update reads the moments as they are stored, or XLA would keep copies of the old ones for it.
        mu = jnp.where(skip, old_mu, c.b1 * old_mu + c.one_minus_b1 * g)
        nu = jnp.where(skip, old_nu, c.b2 * old_nu + c.one_minus_b2 * (g * g))
        direction = mu * c.mu_correction / (jnp.sqrt(nu * c.nu_correction) + c.eps)
        decay = jnp.where(jnp.broadcast_to(decays[place.leaf], p.shape) != 0, c.weight_decay * p, 0)
        update = jnp.where(skip, 0, -c.learning_rate * (direction + decay))

        new_p = p + update
        if dtype.itemsize == 2:
            new_p = round_stochastically(new_p, dtype, noise(step[0], numbers[place.leaf], place.indices))
            update = jnp.where(new_p == p, 0, new_p - p)  # `p` may be infinite
        if self.gives_update:
            update = update.astype(dtype)
            new_p = p + update.astype(acc_dtype)  # as `optax.apply_updates` will find it

        results = (mu, nu, update if self.gives_update else new_p.astype(dtype))
        copies = () if self.copy_dtype is None else (new_p.astype(dtype).astype(self.copy_dtype),)
        return RuleResult(results + copies, scaled_grad * scaled_grad if self.sums_squares else None)
