"""The grouped GEMM: groups of rows, each times a matrix of its own.

The ops see group `i` as the rows `edges[i]:edges[i + 1]`, so that a device may hold any run of the rows and
any run of the groups. The edges rise from 0 or more to at most the number of rows.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Integer

from pallas_kernels import target as targets
from pallas_kernels.formulas.dtypes import accumulation_dtype
from pallas_kernels.gemm.grouped import matmul, sm80
from pallas_kernels.gemm.quantized import matmul as quantized
from pallas_kernels.target import Target
from xtrain_jax.dispatch import precision as precisions
from xtrain_jax.dispatch.checks import FLOATS, check_integers, float_dtype, not_hopper, too_old
from xtrain_jax.dispatch.op import Args, Arrays, Op, ShardingRule, describe
from xtrain_jax.dispatch.primitive import apply
from xtrain_jax.dispatch.sharding import indices_along, is_whole, on_shards
from xtrain_jax.ops.matmul import Matmul
from xtrain_jax.ops.moe import reference
from xtrain_jax.weights.protocol import axes, dense, operand
from xtrain_jax.weights.quantized import QuantizedArray, is_quantized, suits_kernels

type Stack = jax.Array | QuantizedArray  # a matrix for each group

MAX_ROWS = 2**29  # The kernels count rows, and their padding, in 32 bits. Their offsets have 64.


def unsupported_reason(target: Target, rows: int, *operands: Any) -> str | None:
    """Why no grouped kernel can multiply `operands`."""
    if {x.dtype.name for x in operands} not in ({"bfloat16"}, {"float16"}):
        return "the kernel takes only operands that are all bfloat16 or all float16"
    return "it takes at most 2^29 rows" if rows > MAX_ROWS else too_old(target)


def _kernels() -> Any:
    """The two modules have the same functions."""
    return matmul if targets.current().is_hopper else sm80


def promoted(op: str, **arrays: Any) -> list[Any]:
    """The arrays in the dtype that they promote to. Quantised ones take no part, and stay as they are."""
    dtype = float_dtype(op, **{name: x for name, x in arrays.items() if not is_quantized(x)})
    return [x if is_quantized(x) else x.astype(dtype) for x in arrays.values()]


def first_index(indices: jax.Array) -> jax.Array:
    """The first of a device's `indices_along`, or 0 if it has none."""
    return indices[:1].sum(dtype=jnp.int32)


@dataclasses.dataclass(frozen=True)
class _Grouped(Op):
    """XLA's derivative of a loop over tiles would add a whole stack of matrices at each iteration."""

    own_backward = True
    precision: precisions.Precision
    dtype: jnp.dtype

    def _multiply(self, a: jax.Array, b: jax.Array, transposed: tuple[bool, bool]) -> jax.Array:
        op = Matmul(transposed, self.precision, accumulation_dtype(a.dtype, b.dtype, self.dtype))
        return op.reference(a, b)[0]

    def unsupported_reason(self, target: Target, *avals: Any) -> str | None:
        if self.dtype == jnp.float64:
            return "the kernel gives no float64"
        if any(map(is_quantized, avals)) and (reason := not_hopper(target)):
            return reason
        floats = (x for x in avals if not is_quantized(x) and x.dtype in FLOATS)
        return unsupported_reason(target, avals[0].shape[0], *floats)


@dataclasses.dataclass(frozen=True)
class GroupedMatmul(_Grouped):
    """From `x`, `edges` and a stack `w`, `x[group] @ w[group]`, with `w.mT` if `transposed`."""

    name = "grouped_matmul"
    transposed: bool

    def _columns(self, w: Stack) -> int:
        return w.shape[1 if self.transposed else 2]

    def reference(self, x: jax.Array, edges: jax.Array, w: Stack) -> Arrays:
        def multiply(rows: jax.Array, group: jax.Array) -> jax.Array:
            own = jax.tree.map(lambda leaf: lax.dynamic_index_in_dim(leaf, group, keepdims=False), w)
            return self._multiply(rows, dense(own, x.dtype), (False, self.transposed))

        return (reference.matmuls(multiply, x, edges, self._columns(w), self.dtype),)

    def kernel(self, x: jax.Array, edges: jax.Array, w: Stack) -> Arrays:
        if is_quantized(w) and suits_kernels(w) and self.dtype == x.dtype:
            return (quantized.grouped(x, operand(w), self._columns(w), edges, transposed=self.transposed),)
        return (_kernels().matmul(x, dense(w, x.dtype), edges, transposed=self.transposed, dtype=self.dtype),)

    def bwd(self, args: Args, residuals: Args, cotangents: Args, wanted: Sequence[bool]) -> Sequence[Any]:
        # A wider result's cotangent is rounded like `x`, so that the kernels can take it.
        (x, edges, w), dy = args, cotangents[0].astype(args[0].dtype)
        dgrad = dataclasses.replace(self, transposed=not self.transposed, dtype=x.dtype)
        dx = apply(dgrad, dy, edges, w)[0] if wanted[0] else None
        if not wanted[2]:
            return dx, None, None
        floats, pull_back = jax.vjp(functools.partial(dense, dtype=x.dtype), w)
        factors = (dy, x) if self.transposed else (x, dy)
        return dx, None, *pull_back(*apply(GroupedSums(self.precision, floats.dtype), *factors, edges))

    def describe(self, *avals: Any) -> str:
        return f"{describe(avals[0])} @ {describe(avals[2])}" + "ᵀ" * self.transposed


@dataclasses.dataclass(frozen=True)
class GroupedSums(_Grouped):
    """`a[group].T @ b[group]` for each group: the gradient of the matrices."""

    name = "grouped_matmul backward"

    def reference(self, a: jax.Array, b: jax.Array, edges: jax.Array) -> Arrays:
        multiply = functools.partial(self._multiply, transposed=(True, False))
        sums = reference.sums(multiply, a, b, edges, accumulation_dtype(a.dtype, b.dtype, self.dtype))
        return (sums.astype(self.dtype),)

    def kernel(self, a: jax.Array, b: jax.Array, edges: jax.Array) -> Arrays:
        if len(edges) == 1:  # There are no groups.
            return self.reference(a, b, edges)
        return (_kernels().weight_gradient(a, b, edges, dtype=self.dtype),)

    def bwd(self, args: Args, residuals: Args, cotangents: Args, wanted: Sequence[bool]) -> Sequence[Any]:
        (a, b, edges), dw = args, cotangents[0].astype(args[0].dtype)

        def gradient(like: jax.Array, other: jax.Array, transposed: bool) -> jax.Array:
            return apply(GroupedMatmul(self.precision, like.dtype, transposed), other, edges, dw)[0]

        return gradient(a, b, True) if wanted[0] else None, gradient(b, a, False) if wanted[1] else None, None


def _check(x: jax.Array, w: Stack, sizes: jax.Array, transposed: bool) -> None:
    shown = f"x of shape {x.shape} and w of shape {w.shape}"
    if x.ndim != 2 or len(w.shape) != 3:
        raise ValueError(
            f"grouped_matmul needs x [m, k] and w [groups, k, n]; got {shown}. Use jax.vmap for more."
        )
    if x.shape[1] != (k := w.shape[1 + transposed]):
        raise ValueError(
            f"grouped_matmul sums over {x.shape[1]} columns of x but {k} rows of w; got {shown}. "
            "If the matrices are stored transposed, say so with transpose_w."
        )
    check_integers("grouped_matmul", "group_sizes", sizes)
    if sizes.shape != w.shape[:1]:
        raise ValueError(
            f"grouped_matmul: group_sizes must be one for each matrix of w, {w.shape[:1]}; got {sizes.shape}."
        )
    if len(x) >= 2**31:
        raise ValueError(f"grouped_matmul: x must have under 2^31 rows; got {len(x)}. Call it on parts.")


@functools.partial(jax.jit, static_argnames=("transpose_w", "precision", "preferred_element_type"))
def grouped_matmul(
    x: Float[Array, "m k"],
    w: Float[Array, "groups k n"] | QuantizedArray,
    group_sizes: Integer[ArrayLike, " groups"],
    *,
    transpose_w: bool = False,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> Float[Array, "m n"]:
    """As `lax.ragged_dot`: the first `group_sizes[0]` rows of `x` times `w[0]`, the next times `w[1]`...

    Rows past the last group give zeros, whatever they hold, and an empty group's matrix has a gradient of
    exactly 0. A negative size counts as 0, and groups are cut at the last row. Sums run in at least float32.

    Args:
      w: may be `jax.vmap(quantize)` of the matrices. The result then has `x`'s dtype.
      transpose_w: multiply by `w.mT`, without the copy that writing that would cost.
      precision, preferred_element_type: as for `matmul`.

    >>> w = jnp.array([[[2.0]], [[5.0]], [[3.0]]])
    >>> grouped_matmul(jnp.ones((4, 1)), w, jnp.array([2, 0, 1])).tolist()
    [[2.0], [2.0], [3.0], [0.0]]
    """
    sizes = jnp.asarray(group_sizes)
    _check(x, w, sizes, transpose_w)
    x, w = promoted("grouped_matmul", x=x, w=w)
    dtype = float_dtype("grouped_matmul", preferred_element_type, x=x)
    op = GroupedMatmul(precisions.resolve(precision), dtype, transpose_w)
    if not is_whole(sizes):
        sizes = jax.reshard(sizes, jax.typeof(sizes).sharding.update(spec=jax.P()))

    def on_one_device(x: jax.Array, rows: jax.Array, edges: jax.Array, groups: jax.Array, w: Stack) -> Arrays:
        own = lax.dynamic_slice_in_dim(edges, first_index(groups), len(groups) + 1) - first_index(rows)
        return apply(op, x, own.clip(0, len(x)), w)

    w_axes = axes(w, "group", *("nk" if transpose_w else "kn"))
    rule = ShardingRule([("m", "k"), ("m",), (None,), ("group",), *w_axes], [("m", "n")])
    args = x, indices_along(x), _edges(sizes, len(x)), indices_along(w), w
    return on_shards(on_one_device, lambda: rule, args)[0]


def _edges(sizes: jax.Array, rows: int) -> jax.Array:
    """The running sum from 0, which stays at `rows` once it is there, however large the sizes."""
    sizes = sizes.clip(0, min(rows, jnp.iinfo(sizes.dtype).max)).astype(jnp.uint32)
    if len(sizes) * rows < 2**32:
        ends = jnp.minimum(jnp.cumsum(sizes, dtype=jnp.uint32), rows)
    else:
        ends = lax.associative_scan(lambda a, b: jnp.minimum(a + b, rows), sizes)
    return jnp.pad(ends.astype(jnp.int32), (1, 0))
