"""The GEMM op, on plain or quantised weights."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.hijax import ShapedArray
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels import target as targets
from pallas_kernels.formulas.int_packing import QUANT_BLOCK
from pallas_kernels.gemm.dense import float64
from pallas_kernels.gemm.dense import matmul as dense_matmul
from pallas_kernels.gemm.quantized import matmul as quantized
from pallas_kernels.gemm.skinny import matmul as skinny
from pallas_kernels.gemm.skinny.heuristics import MAX_ROWS
from pallas_kernels.target import Target
from xtrain_jax.dispatch import precision as precisions
from xtrain_jax.dispatch import routing
from xtrain_jax.dispatch.checks import FLOATS, too_old
from xtrain_jax.dispatch.op import Args, Arrays, Op, ShardingRule, describe
from xtrain_jax.dispatch.primitive import apply
from xtrain_jax.dispatch.rowwise import RowOp
from xtrain_jax.weights.quantized import QuantizedArray, suits_kernels

TILE = 64
QUANTIZED_DTYPES = ("bfloat16", "float16", "float32")
MAX_SKINNY_ROWS = 16  # With more rows, quantised weights take the `wgmma` kernel and not the skinny GEMM.


def times_transposed(a: jax.Array, b: jax.Array, **options: Any) -> jax.Array:
    """`jnp.matmul(a, b.mT)`. On a CPU, XLA may copy `b` for that, even at every step of a loop."""
    # JAX 0.11 can sum a gradient of the `einsum` in 16 bits.
    if routing.on_cpu() and (jax.__version_info__ >= (0, 12) or min(a.dtype.itemsize, b.dtype.itemsize) > 2):
        return jnp.einsum("...ik,...jk->...ij", a, b, **options)
    return jnp.matmul(a, b.mT, **options)


@dataclasses.dataclass(frozen=True)
class Matmul(Op):
    """`a @ b` on arrays of rank 2 or more, with the last two axes of each swapped if `transposed` says so."""

    name = "matmul"
    transposed: tuple[bool, bool]
    precision: precisions.Precision
    dtype: jnp.dtype

    def _sizes(self, a: Any, b: Any) -> tuple[tuple[Any, ...], int, int, int]:
        """The batch shape, m, k and n."""
        m, k = a.shape[-2:][:: -1 if self.transposed[0] else 1]
        n = b.shape[-2 if self.transposed[1] else -1]
        return jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2]), m, k, n

    def _is_float64(self, a: Any, b: Any) -> bool:
        return jnp.float64 in (a.dtype, b.dtype, self.dtype)

    def reference(self, a: jax.Array, b: jax.Array) -> Arrays:
        a, gemm = a.mT if self.transposed[0] else a, times_transposed if self.transposed[1] else jnp.matmul
        # On a CPU, JAX 0.11 sums a broadcast operand's gradient in the result's dtype.
        widens = jax.__version_info__ < (0, 12) and a.shape[:-2] != b.shape[:-2] and routing.on_cpu()
        summed = jnp.float32 if widens and self.dtype in (jnp.bfloat16, jnp.float16) else self.dtype

        def multiply(a: jax.Array, b: jax.Array, **options: Any) -> jax.Array:
            return gemm(a, b, preferred_element_type=summed, **options).astype(self.dtype)

        wide = any(jnp.issubdtype(x.dtype, jnp.inexact) and x.dtype.itemsize > 2 for x in (a, b))
        with jax.numpy_rank_promotion("allow"):
            if wide and self.precision is None:
                return (precisions.true_float32(multiply, a, b),)
            return (multiply(a, b, precision=self.precision),)

    def unsupported_reason(self, target: Target, a: ShapedArray, b: ShapedArray) -> str | None:
        if any(dtype not in FLOATS for dtype in (a.dtype, b.dtype, self.dtype)):
            return f"the kernel takes only {', '.join(map(str, FLOATS))}"
        return precisions.unsupported_reason(self.precision, target)

    def slower_reason(self, a: ShapedArray, b: ShapedArray) -> str | None:
        _, m, k, n = self._sizes(a, b)
        if self._is_float64(a, b):
            return "cuBLAS has tensor cores for float64, and the kernel does not"
        if k == 1:
            return "with nothing to sum it is an elementwise product, which XLA fuses"
        if (sorted((m, k, n))[1] < TILE and max(a.size, b.size) < TILE**3) or max(m, k, n) < TILE:
            return "the matrices are smaller than a tile"
        return None

    def kernel(self, a: jax.Array, b: jax.Array) -> Arrays:
        batch, m, _, n = self._sizes(a, b)
        if math.prod(b.shape[:-2]) == 1 and not self.transposed[0]:
            a = a.reshape(-1, a.shape[-1])  # One tall GEMM has fewer ragged tiles than many short ones.

        def stacked(x: jax.Array) -> jax.Array:
            whole = x if math.prod(x.shape[:-2]) == 1 else jnp.broadcast_to(x, (*batch, *x.shape[-2:]))
            return whole.reshape(-1, *x.shape[-2:])

        lhs = dense_matmul.Operand(stacked(a), not self.transposed[0])
        rhs = dense_matmul.Operand(stacked(b), self.transposed[1])
        if self._is_float64(a, b):
            c = float64.matmul(lhs, rhs).astype(self.dtype)
        else:
            c = dense_matmul.matmul(lhs, rhs, self.dtype, precisions.ACCURACY[self.precision])
        return (c.reshape(*batch, m, n),)

    def sharding_rule(self, a: ShapedArray, b: ShapedArray) -> ShardingRule:
        batch = self._sizes(a, b)[0]

        def names(x: ShapedArray, matrix: str, transposed: bool) -> tuple[Any, ...]:
            leading = (i if x.shape[i - 2] == batch[i] else None for i in range(2 - x.ndim, 0))
            return (*leading, *(reversed(matrix) if transposed else matrix))

        inputs = [names(a, "mk", self.transposed[0]), names(b, "kn", self.transposed[1])]
        return ShardingRule(inputs, [(*range(-len(batch), 0), "m", "n")])

    def bwd(self, args: Args, residuals: Args, cotangents: Args, wanted: Sequence[bool]) -> Sequence[Any]:
        """dA = dC·Bᵀ and dB = Aᵀ·dC, each itself transposed if its operand is stored so."""
        (a, b), (ta, tb), (dc,) = args, self.transposed, cotangents
        factors = [((dc, False), (b, not tb)), ((a, not ta), (dc, False))]

        def gradient(i: int) -> jax.Array:
            (x, tx), (y, ty) = factors[i]
            if self.transposed[i]:
                (x, tx), (y, ty) = (y, not ty), (x, not tx)
            return dataclasses.replace(self, transposed=(tx, ty))._summed_like(x, y, args[i])

        return [gradient(i) if wanted[i] else None for i in range(2)]

    def _summed_like(self, x: jax.Array, y: jax.Array, like: jax.Array) -> jax.Array:
        """The GEMM, summed over the batch axes that `like` was broadcast along, in `like`'s dtype."""
        batch = self._sizes(x, y)[0]
        own = (1,) * (len(batch) + 2 - like.ndim) + like.shape[:-2]
        summed = [i for i, size in enumerate(batch) if own[i] != size]

        def with_longer_k(z: jax.Array, k_minor: bool) -> jax.Array:
            """Joins those axes to k, to be summed in the accumulator. Only `k_minor` costs a copy."""
            z = jnp.broadcast_to(z, (*batch, *z.shape[-2:]))
            k_axis = z.ndim - 1 if k_minor else z.ndim - 2
            z = jnp.moveaxis(z, summed, range(k_axis - len(summed), k_axis))
            return lax.collapse(z, k_axis - len(summed), k_axis + 1)

        if summed:
            x, y = with_longer_k(x, not self.transposed[0]), with_longer_k(y, self.transposed[1])
        return apply(dataclasses.replace(self, dtype=like.dtype), x, y)[0].reshape(like.shape)

    def batch(self, args: Args, mapped: Sequence[bool]) -> Arrays:
        rank = max(x.ndim - m for x, m in zip(args, mapped, strict=True)) + 1
        each = zip(args, mapped, strict=True)
        return apply(self, *(jnp.expand_dims(x, range(1, 1 + rank - x.ndim)) if m else x for x, m in each))

    def describe(self, *avals: Any) -> str:
        return " @ ".join(describe(x) + "ᵀ" * t for x, t in zip(avals, self.transposed, strict=True))


@dataclasses.dataclass(frozen=True)
class QuantizedMatmul(RowOp):
    """`x @ w`, or `x @ w.T` if `transposed`."""

    name = "quantized_matmul"
    first_weight = 1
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
        y = dot(x.astype(dtype), weights, precision=None if narrow else self.precision)
        return (y.astype(self.dtype),)

    def unsupported_reason(self, target: Target, x: ShapedArray, w: QuantizedArray) -> str | None:
        if x.dtype.name not in QUANTIZED_DTYPES or self.dtype.name not in QUANTIZED_DTYPES:
            return f"the kernel takes only {', '.join(QUANTIZED_DTYPES)}"
        if not suits_kernels(w):
            return f"the kernel needs group_size to be a multiple of {quantized.MIN_GROUP}"
        if not target.is_hopper and self._is_skinny(target, x):
            return too_old(target)
        return precisions.unsupported_reason(self.precision, target)

    def _is_skinny(self, target: Target, x: Any) -> bool:
        most = MAX_SKINNY_ROWS if target.is_hopper else MAX_ROWS  # Only Hopper has a kernel for more.
        return x.dtype.itemsize == 2 and math.prod(x.shape[:-1]) <= most and not self.transposed

    def kernel(self, x: jax.Array, w: QuantizedArray) -> Arrays:
        operands = x, w.operand(), w.shape[0 if self.transposed else 1]
        if self._is_skinny(targets.current(), x):
            return (skinny.matmul(*operands, self.dtype),)
        accuracy = precisions.ACCURACY[self.precision]
        return (
            quantized.matmul(*operands, transposed=self.transposed, out_dtype=self.dtype, accuracy=accuracy),
        )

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

    def describe(self, *avals: Any) -> str:
        return " @ ".join(map(describe, avals)) + "ᵀ" * self.transposed


def _quantized_matmul(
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


def _check(op: Matmul, a: jax.Array, b: jax.Array, shown: str) -> None:
    k_a, k_b = a.shape[-2 if op.transposed[0] else -1], b.shape[-1 if op.transposed[1] else -2]
    if k_a != k_b:
        raise ValueError(
            f"matmul sums over {k_a} columns of a but {k_b} rows of b; got {shown}. "
            "If an operand is stored transposed, say so with transpose_a or transpose_b."
        )
    if any(i != j and 1 not in (i, j) for i, j in zip(a.shape[-3::-1], b.shape[-3::-1], strict=False)):
        raise ValueError(f"matmul needs the leading axes of a and b to be equal or 1; got {shown}.")


@functools.partial(
    jax.jit, static_argnames=("transpose_a", "transpose_b", "precision", "preferred_element_type")
)
def matmul(
    a: ArrayLike,
    b: ArrayLike | QuantizedArray,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> jax.Array:
    """The matrix product `a @ b`, with the shapes and dtypes of `jnp.matmul`.

    Sums run in float32 or wider. Unlike in JAX on a GPU, float32 means float32 and not TF32, unless
    `precision` or `jax.default_matmul_precision` asks for less.

    Args:
      b: may be one matrix from `quantize`. The result then has `a`'s dtype.
      transpose_a, transpose_b: multiply by `a.mT` or `b.mT`, without the copy that writing that would cost.
      precision: for float32 operands. `"highest"` keeps all 24 bits, so that `x @ I` is exact;
        `"tensorfloat32"` keeps 11.
      preferred_element_type: the result's dtype, such as float32 for bfloat16 operands.

    >>> matmul(jnp.ones((2, 3)), jnp.ones((4, 3)), transpose_b=True).shape
    (2, 4)
    """
    if isinstance(a, QuantizedArray) or isinstance(b, QuantizedArray):
        return _quantized_matmul(a, b, (transpose_a, transpose_b), precision, preferred_element_type)
    a, b = jnp.asarray(a), jnp.asarray(b)
    shown = f"a of shape {a.shape} and b of shape {b.shape}"
    if 0 in (a.ndim, b.ndim):
        raise ValueError(f"matmul needs vectors or matrices; got {shown}. Multiply by a scalar with `*`.")

    promoted = jnp.result_type(a, b)
    # The kernel takes floats of different widths as they are: the narrower needs fewer split-float terms.
    a, b = (x if x.dtype in FLOATS and not x.weak_type else x.astype(promoted) for x in (a, b))
    dtype = jax.dtypes.canonicalize_dtype(preferred_element_type or promoted)
    transposed = transpose_a and a.ndim > 1, transpose_b and b.ndim > 1
    op = Matmul(transposed, precisions.resolve(precision), dtype)

    matrices = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    _check(op, *matrices, shown)
    return apply(op, *matrices)[0].squeeze([axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1])
