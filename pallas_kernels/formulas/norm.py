"""RMSNorm and LayerNorm of a row, from its moments.

The moments are means over the row: `mean` (LayerNorm only) and `variance`; and for the backward pass, where
`g` is the cotangent times the weight, `mean_g_x` of `g · (x − mean)` and `mean_g` (LayerNorm only).
"""

from collections.abc import Callable, Sequence

import jax
from jax import lax

type Moments = dict[str, jax.Array]


def deviation(x: jax.Array, moments: Moments) -> jax.Array:
    return x - moments["mean"] if "mean" in moments else x


def row_moments(
    read_x: Callable[[], jax.Array],
    means: Callable[..., Moments],
    subtract_mean: bool,
    read_g: Callable[[], jax.Array] | None = None,
) -> Moments:
    """`means(**terms)` averages each term over a row. The variance is two-pass, so a large mean is harmless.

    The inputs are functions, so that a kernel may read a row again in place of holding it in registers.
    """
    moments = means(mean=read_x()) if subtract_mean else {}
    x = deviation(read_x(), moments)
    terms = {"variance": x * x}
    if read_g:
        g = read_g()
        terms |= {"mean_g_x": g * x, "mean_g": g} if subtract_mean else {"mean_g_x": g * x}
    return moments | means(**terms)


def normalise(x: jax.Array, moments: Moments, eps: float, weights: Sequence[jax.Array]) -> jax.Array:
    weight, *bias = weights
    return sum(bias, deviation(x, moments) * lax.rsqrt(moments["variance"] + eps) * weight)
