"""The AdamW update, as a rule for multi-tensor apply: each array is read once and written once.

A 16-bit parameter, and a moment of 16 or 8 bits, is rounded stochastically by counter-based random bits.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels.formulas import block_scaling
from pallas_kernels.formulas.dtypes import accumulation_dtype
from pallas_kernels.formulas.elementwise import ElementIndex, ElementwiseRule, Leaf, RuleResult, scaled


class Coefficients(NamedTuple):
    """What one step's elements share. `1 − b` is given apart from `b`, in which its digits are lost.

    The last two are None unless they are used. `next_mu_correction` is that of the following step.
    """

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
    eps_root: Any = None
    next_mu_correction: Any = None


def noise(*counters: jax.Array) -> jax.Array:
    """32 bits that look random, from uint32 counters. Put an array last: each is mixed into the next."""
    bits = jnp.uint32(0x9E3779B9)
    for number, counter in enumerate(counters, 1):
        # MurmurHash3's finaliser. The last counter is added to mixed bits, and needs only its middle.
        is_last, bits = number == len(counters), bits + counter
        bits = (bits if is_last else bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
        bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
        bits = bits if is_last else bits ^ (bits >> 16)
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


def _loaded(moment: Leaf, *, signed: bool) -> jax.Array:
    """The values of a moment, which is one array of floats, or codes and their exponents."""
    return moment[0] if len(moment) == 1 else block_scaling.decode(*moment, signed=signed)


def _stored(
    x: jax.Array, old: Leaf, place: ElementIndex, bits: jax.Array | None, skip: jax.Array, *, signed: bool
) -> Leaf:
    """`x` in the form of the moment `old`, rounded by the high half of `bits`."""
    if (dtype := old[0].dtype).itemsize > 2:
        return (x.astype(dtype),)
    assert bits is not None
    x = x.astype(jnp.float32)
    if len(old) == 1:
        return (round_stochastically(x, dtype, bits >> 16).astype(dtype),)
    exponents = block_scaling.exponents_for(x, place.block_max, signed=signed)
    exponents = jnp.where(skip, old[1].astype(jnp.uint32), exponents)  # The codes then stay too.
    return block_scaling.encode(x, exponents, bits, signed=signed), exponents.astype(jnp.uint8)


@dataclasses.dataclass(frozen=True)
class AdamWRule(ElementwiseRule):
    """`(mu, nu, param, grad)` to `(mu, nu, param)`, computed in float32, or float64 if the parameter is.

    Its tables are the stacked `Coefficients`, the step as uint32[1], each leaf's number, and 1 if it decays.
    The update is made from the new moments before they are rounded.

    Attributes:
      gives_update: the third result is the change of the parameter, and the parameter is left as it is.
      copy_dtype: a fourth result is the new parameter in this dtype.
      sums_squares: the terms are the squares of the scaled gradient.
      coefficients: the names of those in the table.
      block_scaled: whether `mu`, and whether `nu`, is two arrays: codes, and the exponent of each.
    """

    name = "adamw"
    gives_update: bool
    copy_dtype: jnp.dtype | None
    sums_squares: bool
    coefficients: tuple[str, ...]
    block_scaled: tuple[bool, bool] = (False, False)

    @property
    def overwrites(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        return sum(self.block_scaled) + (2 if self.gives_update else 3)

    @property
    def fusible(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.gives_update

    def __call__(self, place: ElementIndex, tables: Sequence[Any], *arrays: jax.Array) -> RuleResult:
        (param, grad), split = arrays[-2:], 1 + self.block_scaled[0]
        stored_mu, stored_nu = arrays[:split], arrays[split:-2]
        table, step, numbers, decays = tables
        acc_dtype, dtype = accumulation_dtype(param.dtype), param.dtype
        given = Coefficients(**{name: table[i] for i, name in enumerate(self.coefficients)})
        c: Coefficients = jax.tree.map(lambda x: x.astype(acc_dtype), given)

        old_mu = _loaded(stored_mu, signed=True).astype(acc_dtype)
        old_nu = _loaded(stored_nu, signed=False).astype(acc_dtype)
        scaled_grad = scaled(grad.astype(acc_dtype) if acc_dtype == jnp.float64 else grad, given.grad_scale)
        g, p = scaled_grad.astype(acc_dtype), param.astype(acc_dtype)
        skip = jnp.broadcast_to(c.skip, p.shape) != 0
        # The update reads the moments as they are stored, or XLA would keep copies of the old ones for it.
        mu = jnp.where(skip, old_mu, c.b1 * old_mu + c.one_minus_b1 * g)
        nu = jnp.where(skip, old_nu, c.b2 * old_nu + c.one_minus_b2 * (g * g))
        if c.next_mu_correction is None:
            mu_hat = mu * c.mu_correction
        else:  # Nesterov's
            mu_hat = mu * (c.b1 * c.next_mu_correction) + g * (c.one_minus_b1 * c.mu_correction)
        nu_hat = nu * c.nu_correction
        direction = mu_hat / (jnp.sqrt(nu_hat if c.eps_root is None else nu_hat + c.eps_root) + c.eps)
        decay = jnp.where(jnp.broadcast_to(decays[place.leaf], p.shape) != 0, c.weight_decay * p, 0)
        update = jnp.where(skip, 0, -c.learning_rate * (direction + decay))

        new_p, bits, nu_bits = p + update, None, None
        if any(x.dtype.itemsize <= 2 for x in arrays[:-1]):
            bits = noise(step[0], numbers[place.leaf], place.indices)
            # The parameter takes the low half and `mu` the high. A product mixes both into a third.
            nu_bits = bits * np.uint32(0x9E3779B1) if stored_nu[0].dtype.itemsize <= 2 else None
            if dtype.itemsize == 2:
                new_p = round_stochastically(new_p, dtype, bits)
                update = jnp.where(new_p == p, 0, new_p - p)  # `p` may be infinite
        if self.gives_update:
            update = update.astype(dtype)
            new_p = p + update.astype(acc_dtype)  # as `optax.apply_updates` will find it

        results = (
            *_stored(mu, stored_mu, place, bits, skip, signed=True),
            *_stored(nu, stored_nu, place, nu_bits, skip, signed=False),
            update if self.gives_update else new_p.astype(dtype),
        )
        copies = () if self.copy_dtype is None else (new_p.astype(dtype).astype(self.copy_dtype),)
        return RuleResult(results + copies, scaled_grad * scaled_grad if self.sums_squares else None)
