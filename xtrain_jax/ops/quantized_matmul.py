"""The GEMM of activations and a `QuantizedArray`, which `matmul` hands over to."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.hijax import ShapedArray
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels.formulas.int_packing import QUANT_BLOCK
from pallas_kernels.gemm.quantized import matmul
from pallas_kernels.gemm.skinny import matmul as skinny
from pallas_kernels.target import Target
from xtrain_jax.dispatch import precision as precisions
from xtrain_jax.dispatch.op import Args, Arrays, Op, ShardingRule
from xtrain_jax.dispatch.primitive import apply
from xtrain_jax.weights.protocol import describe, operand
from xtrain_jax.weights.quantized import QuantizedArray, suits_kernels

KERNEL_DTYPES = ("bfloat16", "float16", "float32")
SKINNY_ROWS = 16  # the most for which the skinny GEMM is chosen over the `wgmma` kernel


@dataclasses.dataclass(frozen=True)
class QuantizedMatmul(Op):
    """`x @ w`, or `x @ w.T` if `transposed`."""

    name = "quantized_matmul"
    transposed: bool
    precision: precisions.Precision
    dtype: jnp.dtype

    def reference(self, x: jax.Array, w: QuantizedArray) -> Arrays:
        narrow = x.dtype == self.dtype and x.dtype.itemsize == 2
        with jax.numpy_dtype_promotion("standard"):
            dtype = x.dtype if narrow else jnp.result_type(x, self.dtype, jnp.float32)
        weights = w.dequantize(dtype)
        dims = (((x.ndim - 1,), (int(self.transposed),)), ((), ()))
        dot = functools.partial(lax.dot_general, dimension_numbers=dims)
        if not narrow and self.precision is None:
            return (precisions.true_float32(dot, x.astype(dtype), weights).astype(self.dtype),)
        return (
            dot(x.astype(dtype), weights, precision=None if narrow else self.precision).astype(self.dtype),
        )

    def unsupported_reason(self, target: Target, x: ShapedArray, w: QuantizedArray) -> str | None:
        if x.dtype.name not in KERNEL_DTYPES or self.dtype.name not in KERNEL_DTYPES:
            return f"the kernel takes only {', '.join(KERNEL_DTYPES)}"
        if not suits_kernels(w):
            return f"the kernel needs group_size to be a multiple of {matmul.MIN_GROUP}"
        return precisions.unsupported_reason(self.precision, target)

    def kernel(self, x: jax.Array, w: QuantizedArray) -> Arrays:
        outputs = w.shape[0 if self.transposed else 1]
        if 0 in (x.size, outputs):
            return (jnp.zeros((*x.shape[:-1], outputs), self.dtype),)
        rows, packed = x.reshape(-1, x.shape[-1]), operand(w)
        if x.dtype.itemsize == 2 and len(rows) <= SKINNY_ROWS and not self.transposed:
            y = skinny.matmul(rows, packed, outputs, self.dtype)
        else:
            accuracy = precisions.ACCURACY[self.precision]
            y = matmul.matmul(
                rows, packed, outputs, transposed=self.transposed, out_dtype=self.dtype, accuracy=accuracy
            )
        return (y.reshape(*x.shape[:-1], outputs),)

    def sharding_rule(self, x: ShapedArray, w: QuantizedArray) -> ShardingRule:
        """An axis can be split only into whole blocks and groups."""
        whole_groups = w.codes.shape[0] * QUANT_BLOCK % (w.group_size or 1) == 0
        k, n = "k" if whole_groups and not w.padding[0] else None, None if w.padding[1] else "n"
        rows, (summed, kept) = range(x.ndim - 1), (n, k) if self.transposed else (k, n)
        inputs = [(*rows, summed), (k, n, None, None), (k if w.group_size else None, n)]
        return ShardingRule(inputs, [(*rows, kept)])

    def bwd(self, args: Args, residuals: Args, cotangents: Args, wanted: Sequence[bool]) -> Sequence[Any]:
        """dx is the GEMM with the transposed weights. The scales' gradient is plain JAX."""
        x, w = args
        dgrad = dataclasses.replace(self, transposed=not self.transposed, dtype=x.dtype)
        dx = apply(dgrad, *cotangents, w)[0] if wanted[0] else None
        return dx, jax.vjp(functools.partial(self.reference, x), w)[1](cotangents)[0] if wanted[1] else None

    def batch(self, args: Args, mapped: Sequence[bool]) -> Args | None:
        return None if mapped[1] else apply(self, *args)

    def describe(self, *avals: Any) -> str:
        return " @ ".join(map(describe, avals)) + "ᵀ" * self.transposed


def quantized_matmul(
    a: ArrayLike | QuantizedArray,
    b: ArrayLike | QuantizedArray,
    transposed: tuple[bool, bool],
    precision: lax.PrecisionLike,
    dtype: DTypeLike | None,
) -> jax.Array:
    """`matmul` where an operand is quantised. The weights do not promote the result's dtype."""
    if isinstance(a, QuantizedArray) or not isinstance(b, QuantizedArray):
        raise TypeError("matmul takes only b quantised; got a quantised a. Swap and transpose the operands.")
    x = jnp.asarray(a)
    shown = f"a of shape {x.shape} and a quantised b of shape {b.shape}"
    if x.ndim == 0 or len(b.shape) != 2:
        raise ValueError(
            f"matmul needs a vector or matrices, and one matrix; got {shown}. Use jax.vmap for more."
        )
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        x = x.astype(jnp.float32)
    if transposed[0] and x.ndim > 1:
        x = x.mT
    if x.shape[-1] != (inputs := b.shape[transposed[1]]):
        raise ValueError(
            f"matmul sums over {x.shape[-1]} columns of a but {inputs} rows of b; got {shown}. "
            "quantize takes weights as [inputs, outputs]; for the other way round, pass transpose_b."
        )
    dtype = jax.dtypes.canonicalize_dtype(dtype or x.dtype)
    op = QuantizedMatmul(transposed[1], precisions.resolve(precision), dtype)
    return apply(op, x, b)[0]
