"""The product of activations and a `QuantizedArray`, which `matmul` hands over to."""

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
from xtrain_jax.dispatch.op import Apply, Arrays, Op, ShardingRule
from xtrain_jax.dispatch.primitive import apply
from xtrain_jax.weights import stacked
from xtrain_jax.weights.quantized import QuantizedArray

KERNEL_DTYPES = ("bfloat16", "float16", "float32")
SKINNY_ROWS = 16  # the most for which the skinny GEMM is chosen over the `wgmma` kernel


@dataclasses.dataclass(frozen=True)
class QuantizedMatmul(Op):
    """`x @ w`, or `x @ w.T` if `transposed`, where `w` comes as its codes and scales."""

    name = "quantized_matmul"
    group_size: int | None
    padding: tuple[int, int]
    transposed: bool
    precision: precisions.Precision
    dtype: jnp.dtype

    def _weights(self, codes: Any, scales: Any) -> QuantizedArray:
        return QuantizedArray(codes, scales, self.group_size, self.padding)

    def reference(self, x: jax.Array, codes: jax.Array, scales: jax.Array) -> Arrays:
        narrow = x.dtype == self.dtype and x.dtype.itemsize == 2
        with jax.numpy_dtype_promotion("standard"):
            dtype = x.dtype if narrow else jnp.result_type(x, self.dtype, jnp.float32)
        w = self._weights(codes, scales).dequantize(dtype)
        axes = (((x.ndim - 1,), (int(self.transposed),)), ((), ()))
        product = functools.partial(lax.dot_general, dimension_numbers=axes)
        if not narrow and self.precision is None:
            return (precisions.true_float32(product, x.astype(dtype), w).astype(self.dtype),)
        return (product(x.astype(dtype), w, precision=None if narrow else self.precision).astype(self.dtype),)

    def unsupported_reason(
        self, target: Target, x: ShapedArray, codes: ShapedArray, scales: ShapedArray
    ) -> str | None:
        if x.dtype.name not in KERNEL_DTYPES or self.dtype.name not in KERNEL_DTYPES:
            return f"the kernel takes only {', '.join(KERNEL_DTYPES)}"
        if not stacked.is_readable(self._weights(codes, scales)):
            return f"the kernel needs group_size to be a multiple of {matmul.SMALLEST_GROUP}"
        return precisions.unsupported_reason(self.precision, target)

    def kernel(self, x: jax.Array, codes: jax.Array, scales: jax.Array) -> Arrays:
        w = self._weights(codes, scales)
        outputs = w.shape[0 if self.transposed else 1]
        if 0 in (x.size, outputs):
            return (jnp.zeros((*x.shape[:-1], outputs), self.dtype),)
        rows, packed = x.reshape(-1, x.shape[-1]), stacked.for_kernels(w)
        if x.dtype.itemsize == 2 and len(rows) <= SKINNY_ROWS and not self.transposed:
            y = skinny.matmul(rows, packed, outputs, self.dtype)
        else:
            accuracy = precisions.ACCURACY[self.precision]
            y = matmul.matmul(
                rows, packed, outputs, transposed=self.transposed, out_dtype=self.dtype, accuracy=accuracy
            )
        return (y.reshape(*x.shape[:-1], outputs),)

    def sharding_rule(self, x: ShapedArray, codes: ShapedArray, scales: ShapedArray) -> ShardingRule:
        """An axis can be split only into whole blocks and groups."""
        whole_groups = codes.shape[0] * QUANT_BLOCK % (self.group_size or 1) == 0
        k, n = "k" if whole_groups and not self.padding[0] else None, None if self.padding[1] else "n"
        rows, (summed, kept) = range(x.ndim - 1), (n, k) if self.transposed else (k, n)
        inputs = [(*rows, summed), (k, n, None, None), (k if self.group_size else None, n)]
        return ShardingRule(inputs, [(*rows, kept)])

    def backward(
        self, apply: Apply, args: Arrays, outputs: Arrays, cotangents: Arrays, wanted: Sequence[bool]
    ) -> Sequence[jax.Array | None]:
        """dx is the product with the weights turned. The scales' gradient is plain JAX."""
        x, codes, scales = args
        turned = dataclasses.replace(self, transposed=not self.transposed, dtype=x.dtype)
        dx = apply(turned, *cotangents, codes, scales)[0] if wanted[0] else None
        dscales = (
            jax.vjp(lambda s: self.reference(x, codes, s), scales)[1](cotangents)[0] if wanted[2] else None
        )
        return dx, None, dscales

    def batch(self, apply: Apply, args: Arrays, mapped: Sequence[bool]) -> Arrays | None:
        return None if any(mapped[1:]) else apply(self, *args)

    def describe(self, *avals: Any) -> str:
        w = self._weights(*avals[1:])
        return f"{Op.describe(self, avals[0])} @ int{w.bits}{list(w.shape)}" + "ᵀ" * self.transposed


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
    op = QuantizedMatmul(b.group_size, b.padding, transposed[1], precisions.resolve(precision), dtype)
    return apply(op, x, b.codes, b.scales)[0]
