"""Random matrices in each form that ops take. All keep the product with a standard normal row near 1."""

import jax
import jax.numpy as jnp
import numpy as np

import xtrain_jax as xt
from tests.contract.random_calls.draw import Form
from xtrain_jax.models.weights import Adapted


def plain(draw, *shape, transposed=False, **options):
    """`[..., k, n]`, or stored as `[..., n, k]`."""
    *stack, k, n = shape
    return draw.normal(*stack, *((n, k) if transposed else (k, n)), std=max(k, 1) ** -0.5, **options)


def dequantized(integers, scales, bits, group_size):
    k = integers.shape[-2]
    return integers * jnp.repeat(scales, group_size or k, -2)[..., :k, :]


def from_integers(integers, scales, bits, group_size):
    if integers.ndim > 2:
        return jax.vmap(lambda *each: from_integers(*each, bits, group_size))(integers, scales)
    return xt.QuantizedArray.from_integers(integers, scales, bits=bits, group_size=group_size)


def by_quantize(integers, scales, bits, group_size):
    return xt.quantize(dequantized(integers, scales, bits, group_size), bits=bits, group_size=group_size)


def quantized(draw, *shape, transposed=False, make=from_integers):
    """Each group starts with the least integer, so that `quantize` can find its scale exactly."""
    (*stack, k, n), bits = shape, draw.one_of(4, 8)
    limit, group_size = 2 ** (bits - 1), draw.one_of(None, 16, 32, 32, 64, 64, 128, 128, 48, 256, 192, 7)
    unit, (k, n) = max(k, 1) ** -0.5 / limit, (n, k) if transposed else (k, n)

    def fill(rng, shape):
        integers = rng.integers(-limit, limit, shape)
        integers[..., :: group_size or max(k, 1), :] = -limit
        return integers

    groups = -(-k // group_size) if group_size else 1
    scales = draw.normal(
        *(*stack, groups, n), dtype="float32", then=lambda x: unit * (np.sign(x) + x / 2), frozen=True
    )
    return Form(make, dequantized, (draw.array((*stack, k, n), "int8", fill), scales, bits, group_size))


def with_codes(draw, *shape, **options):
    """For `fp8=True`: half of them come rounded already."""
    w = plain(draw, *shape, **options)
    is_rounded = w.dtype.itemsize == 2 and all(w.shape) and draw.chance(0.5)
    return Form(xt.RoundedMatrix.of, lambda w: w, (w,)) if is_rounded else w


def adapted(draw, k, n, *, fp8):
    """LoRA over a base that is mostly frozen, since only the single ops give a base's gradient."""
    if not fp8 and draw.chance(0.4):
        base = quantized(draw, k, n)
    else:
        base = (with_codes if fp8 else plain)(draw, k, n, frozen=draw.chance(0.9))
    rank, dtype = draw.size(40, 256, real=(4, 8, 16, 32, 64), least=1), draw.one_of(draw.dtype, draw.wide)
    factors = plain(draw, k, rank, dtype=dtype), plain(draw, rank, n, dtype=dtype)
    return Form(Adapted, lambda base, a, b, scale: base + scale * a @ b, (base, *factors, 0.75))


def queued(draw, k, n, *, is_quantized):
    """With the hints of a decoding step."""
    transposed = not is_quantized and draw.chance(0.7)
    w = quantized(draw, k, n) if is_quantized else plain(draw, k, n, transposed=transposed)
    following = draw.maybe(draw.normal(draw.width(), 8))
    return Form(xt.Queued, lambda w, _, transposed: w.T if transposed else w, (w, following, transposed))
