"""A mixture of SwiGLU experts, which drops no token.

A slot is one of a token's `top_k` choices. Slots are sorted by expert, so that each expert multiplies one run
of rows. Within an op, an id equal to the number of experts marks a slot that is not used, whose weight is 0.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.hijax import ShapedArray
from jaxtyping import Array, ArrayLike, Float, Integer

from pallas_kernels.formulas.dtypes import accumulation_dtype
from pallas_kernels.gemm.grouped import scheduler
from pallas_kernels.moe import decode
from pallas_kernels.moe import grouped as kernels
from pallas_kernels.target import Target
from xtrain_jax.dispatch.checks import RowOp, as_matrix, float_dtype
from xtrain_jax.dispatch.op import Apply, Arrays, Axes, Op, ShardingRule
from xtrain_jax.dispatch.primitive import apply
from xtrain_jax.dispatch.routing import Setting, current_request, implementation, spans_auto_mesh
from xtrain_jax.dispatch.sharding import on_shards
from xtrain_jax.ops.embedding.api import embed
from xtrain_jax.ops.matmul import matmul
from xtrain_jax.ops.moe import grouped_matmul
from xtrain_jax.ops.silu_mul import silu_mul
from xtrain_jax.weights import stacked
from xtrain_jax.weights.quantized import QuantizedArray
from xtrain_jax.weights.stacked import Stack


def _by_masks(x: jax.Array, ids: jax.Array, weights: jax.Array, *matrices: Stack) -> jax.Array:
    """Every expert on all tokens, for a mesh with Auto axes, over which XLA would gather them to sort."""

    @jax.checkpoint
    def add(total: jax.Array, expert: tuple[jax.Array, Sequence[Stack]]) -> tuple[jax.Array, None]:
        chosen, (gate, up, down) = ids == expert[0], expert[1]

        def product(rows: jax.Array, w: Stack) -> jax.Array:
            own = chosen.any(-1, keepdims=True)
            return jnp.where(own, matmul(jnp.where(own, rows, 0), w), 0)

        result = product(silu_mul(product(x, gate), product(x, up)), down).astype(total.dtype)
        return total + result * jnp.where(chosen, weights, 0).sum(-1, keepdims=True), None

    experts = jnp.arange(matrices[0].shape[0], dtype=jnp.int32), matrices
    return jax.lax.scan(add, jnp.zeros_like(x, weights.dtype), experts)[0].astype(x.dtype)


def _in_parts(
    x: jax.Array, ids: jax.Array, weights: jax.Array, gate: Stack, up: Stack, down: Stack
) -> jax.Array:
    """The layer from other ops, each by its own route."""
    if spans_auto_mesh([jax.typeof(x)]):
        return _by_masks(x, ids, weights, gate, up, down)
    order, edges = scheduler.sort(ids.ravel(), gate.shape[0])
    product = functools.partial(grouped_matmul.product, edges=edges)

    rows = embed(as_matrix(x), order // max(ids.shape[-1], 1))
    results = product(silu_mul(product(rows, gate), product(rows, up)), down)
    results = embed(results, jnp.argsort(order).reshape(ids.shape))
    return (results.astype(weights.dtype) * weights[..., None]).sum(-2).astype(x.dtype)


class _Experts(RowOp):
    """An op of `x`, the ids, the routing weights, the three stacks of matrices, and perhaps more."""

    def shared(self, count: int) -> Sequence[bool]:
        return [i >= 3 for i in range(count)]

    def unsupported_reason(self, target: Target, *avals: ShapedArray) -> str | None:
        return grouped_matmul.unsupported_reason(target, avals[1].size, avals[0])

    def describe(self, *avals: Any) -> str:
        return f"{Op.describe(self, avals[0])}, top {avals[1].shape[-1]} of {Op.describe(self, avals[3])}"


def _axes(avals: Sequence[ShapedArray]) -> list[Axes]:
    rows, stack = (*range(avals[0].ndim - 1), None), (None,) * 3
    return [rows, rows, rows, stack, stack, stack]


def _is_empty(args: Arrays) -> bool:
    return any(x.size == 0 for x in args)


def _zeros(op: Op, args: Arrays) -> Arrays:
    return tuple(jnp.zeros(y.shape, y.dtype) for y in jax.eval_shape(op.reference, *args))


def _are_few(x: jax.Array) -> bool:
    return x.size <= decode.MOST_TOKENS * x.shape[-1]


def _for_few(x: jax.Array, ids: jax.Array, weights: jax.Array, *matrices: Stack) -> Arrays:
    rows, hidden = map(as_matrix, (x, ids, weights)), matrices[0].shape[2]
    return (decode.forward(*rows, *map(stacked.for_kernels, matrices), hidden=hidden).reshape(x.shape),)


@dataclasses.dataclass(frozen=True)
class FewQuantized(_Experts):
    """For a few tokens, and the leaves of three stacks, some quantised. It is differentiated in parts."""

    name = "moe"
    matrices: Any  # their structure as a pytree
    setting: Setting

    def _in_parts(self, setting: Setting, *args: jax.Array) -> Arrays:
        with implementation(setting):
            return (_in_parts(*args[:3], *self.matrices.unflatten(args[3:])),)

    def reference(self, *args: jax.Array) -> Arrays:
        return self._in_parts("xla", *args)

    def kernel(self, *args: jax.Array) -> Arrays:
        return (
            _zeros(self, args) if _is_empty(args) else _for_few(*args[:3], *self.matrices.unflatten(args[3:]))
        )

    def sharding_rule(self, *avals: ShapedArray) -> ShardingRule:
        rows = _axes(avals)[:3]
        return ShardingRule([*rows, *((None,) * aval.ndim for aval in avals[3:])], rows[:1])

    def backward(
        self, apply: Apply, args: Arrays, outputs: Arrays, cotangents: Arrays, wanted: Sequence[bool]
    ) -> Sequence[jax.Array | None]:
        return jax.vjp(functools.partial(self._in_parts, self.setting), *args)[1](cotangents)

    def batch(self, apply: Apply, args: Arrays, mapped: Sequence[bool]) -> Arrays | None:
        """More tokens may no longer be few."""
        return super().batch(lambda _, *args: self._in_parts(self.setting, *args), args, mapped)

    def describe(self, *avals: Any) -> str:
        gate = stacked.describe(self.matrices.unflatten(avals[3:])[0])
        return f"{Op.describe(self, avals[0])}, top {avals[1].shape[-1]} of {gate}"


@dataclasses.dataclass(frozen=True)
class Moe(_Experts):
    """With `keep`, the kernel also leaves what its backward kernels need. The plain forms need nothing."""

    name = "moe"
    keep: bool = False

    def reference(self, *args: jax.Array) -> Arrays:
        x, ids, _, gate, *_ = args
        with implementation("xla"):
            y = _in_parts(*args)
        kept = jnp.zeros_like(x, shape=kernels.kept_shape(ids.size, *gate.shape[::2]))
        return (y, kept) if self.keep else (y,)

    def kernel(self, *args: jax.Array) -> Arrays:
        if _is_empty(args):
            return _zeros(self, args)
        if not self.keep and _are_few(args[0]):
            return _for_few(*args)
        x, ids, weights = map(as_matrix, args[:3])
        y, *kept = kernels.forward(x, ids, weights, kernels.Matrices(*args[3:]), keep=self.keep)
        return y.reshape(args[0].shape), *kept

    def sharding_rule(self, *avals: ShapedArray) -> ShardingRule:
        inputs = _axes(avals)
        return ShardingRule(inputs, [inputs[0], inputs[-1]][: 1 + self.keep])

    def keeping(self, perturbed: Sequence[bool]) -> Op | None:
        return None if self.keep else Moe(keep=True)

    def backward(
        self, apply: Apply, args: Arrays, outputs: Arrays, cotangents: Arrays, wanted: Sequence[bool]
    ) -> Sequence[jax.Array | None]:
        _, kept = outputs
        dx, *others = apply(MoeBackward(), *args, kept, cotangents[0])
        return dx, None, *others

    def batch(self, apply: Apply, args: Arrays, mapped: Sequence[bool]) -> Arrays | None:
        return None if self.keep else super().batch(apply, args, mapped)


@dataclasses.dataclass(frozen=True)
class MoeBackward(_Experts):
    """From `Moe`'s arguments, what it kept, and its cotangent, the gradients of all but the ids."""

    name = "moe backward"

    def reference(self, x: jax.Array, ids: jax.Array, *others: jax.Array) -> Arrays:
        *floats, _, dy = others
        return jax.vjp(lambda x, *floats: Moe().reference(x, ids, *floats), x, *floats)[1]((dy,))

    def kernel(self, *args: jax.Array) -> Arrays:
        if _is_empty(args):
            return _zeros(self, args)
        (x, ids, weights), (*matrices, kept, dy) = map(as_matrix, args[:3]), args[3:]
        dx, dweights, *others = kernels.backward(
            x, ids, weights, kernels.Matrices(*matrices), kept, as_matrix(dy)
        )
        return dx.reshape(dy.shape), dweights.reshape(args[1].shape), *others

    def sharding_rule(self, *avals: ShapedArray) -> ShardingRule:
        inputs = _axes(avals)
        return ShardingRule([*inputs, inputs[-1], inputs[0]], inputs[1:])

    def batch(self, apply: Apply, args: Arrays, mapped: Sequence[bool]) -> None:
        """As more tokens, the slices would have their matrices' gradients summed together."""


def _check(x: jax.Array, ids: jax.Array, weights: jax.Array, gate: Stack, up: Stack, down: Stack) -> None:
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"moe: expert_ids must be integers; got {ids.dtype}. Cast with astype(jnp.int32).")
    if 0 in (x.ndim, ids.ndim) or ids.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"moe needs x [..., d] and expert_ids [..., top_k], with the same leading axes; "
            f"got {x.shape} and {ids.shape}."
        )
    if ids.size >= 2**31:
        raise ValueError(f"moe: expert_ids must be under 2^31 in all; got {ids.shape}. Call it on parts.")
    if weights.shape != ids.shape:
        raise ValueError(f"moe: expert_weights must be one for each id, {ids.shape}; got {weights.shape}.")
    if len(gate.shape) != 3 or gate.shape[1] != x.shape[-1]:
        raise ValueError(
            f"moe: w_gate must be [experts, d, f], with x's d of {x.shape[-1]}; got {gate.shape}."
        )
    experts, d, f = gate.shape
    for name, w, shape in ("w_up", up, (experts, d, f)), ("w_down", down, (experts, f, d)):
        if w.shape != shape:
            raise ValueError(f"moe: {name} must be {shape} to go with w_gate, {gate.shape}; got {w.shape}.")


@jax.jit
def moe(
    x: Float[Array, "... d"],
    expert_ids: Integer[ArrayLike, "... top_k"],
    expert_weights: Float[ArrayLike, "... top_k"],
    w_gate: Float[Array, "experts d f"] | QuantizedArray,
    w_up: Float[Array, "experts d f"] | QuantizedArray,
    w_down: Float[Array, "experts f d"] | QuantizedArray,
) -> Float[Array, "... d"]:
    """For each token, `Σ weight · (silu(x @ w_gate[id]) * (x @ w_up[id])) @ w_down[id]` over its experts.

    Experts have no capacity, so any routing is served in full. An id that is negative or too large adds
    nothing, whatever its weight: that is how to skip a padding token, or an expert on another device.
    Sums run in at least float32 and in a fixed order. The result has the dtype that `x` and the matrices
    promote to, in which neither the routing weights nor matrices from `jax.vmap(quantize)` take part.

    >>> w = jnp.array([10.0, 20.0]).reshape(2, 1, 1)
    >>> moe(jnp.full((1, 1), 2.0), jnp.array([[1, 0]]), jnp.array([[0.5, 1.0]]), w, w, 1 / w).tolist()
    [[80.0]]
    """
    ids, weights = jnp.asarray(expert_ids), jnp.asarray(expert_weights)
    _check(x, ids, weights, w_gate, w_up, w_down)
    x, *matrices = stacked.promoted("moe", x=x, w_gate=w_gate, w_up=w_up, w_down=w_down)
    weights = weights.astype(accumulation_dtype(float_dtype("moe", x=x, expert_weights=weights)))
    leaves, structure = jax.tree.flatten(tuple(matrices))
    # Before the cast, which would wrap a large id into range.
    ids = jnp.where(
        (ids >= 0) & (ids <= min(w_gate.shape[0], jnp.iinfo(ids.dtype).max)), ids.astype(jnp.int32), -1
    )

    def on_one_device(
        x: jax.Array, ids: jax.Array, weights: jax.Array, experts: jax.Array, *leaves: Any
    ) -> Arrays:
        ids -= stacked.first(experts)
        ids = jnp.where(ids < 0, len(experts), jnp.minimum(ids, len(experts)))
        weights = jnp.where(ids < len(experts), weights, 0)
        if not any(map(stacked.is_quantized, matrices)):
            return apply(Moe(), x, ids, weights, *leaves)
        if _are_few(x) and x.dtype.itemsize == 2 and all(map(stacked.is_readable, matrices)):
            return apply(FewQuantized(structure, current_request().setting), x, ids, weights, *leaves)
        return (_in_parts(x, ids, weights, *structure.unflatten(leaves)),)

    rows, f = (*range(x.ndim - 1), None), None if any(map(stacked.is_quantized, matrices)) else "f"
    axes = itertools.chain(*map(stacked.axes, matrices, (None, None, f), (f, f, None)))
    signature = ShardingRule([rows, *[(*rows[:-1], "slot")] * 2, ("group",), *axes], [rows])
    return on_shards(on_one_device, lambda: signature, (x, ids, weights, stacked.numbers(w_gate), *leaves))[0]
