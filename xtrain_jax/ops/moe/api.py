"""A mixture of experts, which drops no token.

A slot is one of a token's `top_k` choices. Slots are sorted by expert, so that each expert multiplies one run
of rows. Within an op, an id equal to the number of experts marks a slot that is not used, whose weight is 0.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Integer

from pallas_kernels.formulas.activations import Activation
from pallas_kernels.gemm.grouped import scheduler
from pallas_kernels.moe import decode
from pallas_kernels.moe import grouped as kernels
from pallas_kernels.target import Target
from xtrain_jax.dispatch import precision as precisions
from xtrain_jax.dispatch.checks import (
    as_matrix,
    check_integers,
    check_shapes,
    not_hopper,
    wide_dtype,
)
from xtrain_jax.dispatch.op import Args, Arrays, ShardingRule, describe, unsplit
from xtrain_jax.dispatch.primitive import CompositeOp, apply
from xtrain_jax.dispatch.routing import current_request, implementation, spans_auto_mesh
from xtrain_jax.dispatch.rowwise import RowOp, WithBackwardKernel
from xtrain_jax.dispatch.sharding import indices_along, on_shards
from xtrain_jax.ops import activation as activations
from xtrain_jax.ops.activation import ActivationFunction, activate, trace_activation
from xtrain_jax.ops.embedding.api import embed
from xtrain_jax.ops.matmul import matmul
from xtrain_jax.ops.moe.grouped_matmul import GroupedMatmul, Stack, first_index, promoted, unsupported_reason
from xtrain_jax.weights.protocol import axes, operand
from xtrain_jax.weights.quantized import QuantizedArray, is_quantized, suits_kernels

type Biases = Sequence[jax.Array | None]  # of the stacks before the activation
type Expert = Callable[[Callable[..., jax.Array], jax.Array, Sequence[Stack], Biases], jax.Array]


def _expert(activation: Activation, captured: Sequence[jax.Array] = ()) -> Expert:
    """An expert's MLP, as a function of a GEMM, the rows, the matrices and any biases."""

    def mlp(
        gemm: Callable[..., jax.Array], rows: jax.Array, matrices: Sequence[Stack], biases: Biases
    ) -> jax.Array:
        parts = [gemm(rows, w, bias) for w, bias in itertools.zip_longest(matrices[:-1], biases)]
        return gemm(activate(activation, parts, captured), matrices[-1], None)

    return mlp


def _by_masks(
    mlp: Expert, x: jax.Array, ids: jax.Array, weights: jax.Array, *matrices: Stack, biases: Biases = ()
) -> jax.Array:
    """Every expert on all tokens, for a mesh with Auto axes, over which XLA would gather them to sort."""

    @jax.checkpoint
    def add(total: jax.Array, expert: tuple[jax.Array, Sequence[Stack], Biases]) -> tuple[jax.Array, None]:
        chosen = ids == expert[0]

        def gemm(rows: jax.Array, w: Stack, bias: jax.Array | None) -> jax.Array:
            own = chosen.any(-1, keepdims=True)
            y = matmul(jnp.where(own, rows, 0), w)
            return jnp.where(own, y if bias is None else y + jnp.broadcast_to(bias, y.shape), 0)

        result = mlp(gemm, x, *expert[1:]).astype(total.dtype)
        return total + result * jnp.where(chosen, weights, 0).sum(-1, keepdims=True), None

    experts = jnp.arange(matrices[0].shape[0], dtype=jnp.int32), matrices, biases
    return jax.lax.scan(add, jnp.zeros_like(x, weights.dtype), experts)[0].astype(x.dtype)


def _in_parts(
    mlp: Expert, x: jax.Array, ids: jax.Array, weights: jax.Array, *matrices: Stack, biases: Biases = ()
) -> jax.Array:
    """The layer from other ops, each by its own route."""
    if spans_auto_mesh(x):
        return _by_masks(mlp, x, ids, weights, *matrices, biases=biases)
    order, edges = scheduler.sort(ids.ravel(), matrices[0].shape[0])

    def gemm(rows: jax.Array, w: Stack, bias: jax.Array | None) -> jax.Array:
        y = apply(GroupedMatmul(precisions.resolve(None), x.dtype, transposed=False), rows, edges, w)[0]
        return y if bias is None else y + embed(jnp.pad(bias, [(0, 1), (0, 0)]), ids.ravel()[order])

    rows = embed(as_matrix(x), order // max(ids.shape[-1], 1))
    results = embed(mlp(gemm, rows, matrices, biases), jnp.argsort(order).reshape(ids.shape))
    return (results.astype(weights.dtype) * weights[..., None]).sum(-2).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class _MoeOp(RowOp):
    """An op of `x`, the ids, the routing weights and the stacks: any gate's, `up`'s and `down`'s.

    A bias for each stack before `down` may follow.
    """

    name = "moe"
    first_weight = 3

    activation: Activation

    def _stacks_and_biases(self, args: Args) -> tuple[Args, Args]:
        return args[3 : 4 + self.activation.parts], args[4 + self.activation.parts :]

    def _from_other_ops(self, *args: Any) -> Args:
        stacks, biases = self._stacks_and_biases(args)
        return (_in_parts(_expert(self.activation), *args[:3], *stacks, biases=biases),)

    def unsupported_reason(self, target: Target, *avals: Any) -> str | None:
        return not_hopper(target) or unsupported_reason(target, avals[1].size, avals[0])

    def kernel(self, *args: Any) -> Args:
        """The decoding kernels."""
        (x, ids, weights), experts = args[:3], self._stacks_and_biases(tuple(map(operand, args)))
        return (
            decode.forward(x, ids, weights, *experts, activation=self.activation, hidden=args[3].shape[2]),
        )

    def describe(self, *avals: Any) -> str:
        return f"{describe(avals[0])}, top {avals[1].shape[-1]} of {describe(avals[3])}"


def _are_few(x: Any) -> bool:
    return x.size <= decode.MAX_TOKENS * x.shape[-1]


@dataclasses.dataclass(frozen=True)
class QuantizedMoe(_MoeOp, CompositeOp):
    """Its kernels are for decoding. More tokens, and the backward pass, take the grouped GEMMs."""

    def composed(self, *args: Any) -> Args:
        return self._from_other_ops(*args)

    def unsupported_reason(self, target: Target, *avals: Any) -> str | None:
        if not _are_few(avals[0]) or not all(map(suits_kernels, self._stacks_and_biases(avals)[0])):
            return "it takes a few tokens, and groups that are multiples of 16"
        return super().unsupported_reason(target, *avals)


@dataclasses.dataclass(frozen=True)
class Moe(_MoeOp, WithBackwardKernel):
    """The one residual is the first GEMM's result, in the slots' sorted order."""

    residuals_by_row = False

    def reference(self, *args: jax.Array) -> Arrays:
        with implementation("xla"):
            return self._from_other_ops(*args)

    def residual_types(self, *args: Any) -> Sequence[jax.ShapeDtypeStruct]:
        x, ids, _, first, *_ = args
        shape = kernels.residual_shape(ids.size, first.shape[0], first.shape[2], self.activation.parts)
        return [jax.ShapeDtypeStruct(shape, x.dtype)]

    def _kernel_args(self, args: Args) -> tuple[Any, Any, Any, kernels.Matrices, Activation]:
        (x, ids, weights), ((*first, down), biases) = args[:3], self._stacks_and_biases(args)
        return x, ids, weights, kernels.Matrices(first, down, biases), self.activation

    def kernel(self, *args: Any, keep: bool = False) -> Sequence[jax.Array]:
        if _are_few(args[0]) and not keep:
            return super().kernel(*args)
        return kernels.forward(*self._kernel_args(args), keep=keep)

    def backward_kernel(
        self, args: Args, saved: Arrays, cotangents: Arrays, wanted: Sequence[bool]
    ) -> Sequence[Any]:
        dx, *others = kernels.backward(*self._kernel_args(args), saved[1], *cotangents)
        return dx, None, *others


def _check(x: jax.Array, ids: jax.Array, weights: jax.Array, stacks: dict[str, Stack]) -> None:
    check_integers("moe", "expert_ids", ids)
    if 0 in (x.ndim, ids.ndim) or ids.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"moe needs x [..., d] and expert_ids [..., top_k], with the same leading axes; "
            f"got {x.shape} and {ids.shape}."
        )
    if ids.size >= 2**31:
        raise ValueError(f"moe: expert_ids must be under 2^31 in all; got {ids.shape}. Call it on parts.")
    if weights.shape != ids.shape:
        raise ValueError(f"moe: expert_weights must be one for each id, {ids.shape}; got {weights.shape}.")
    (name, first), *others = stacks.items()
    if len(first.shape) != 3 or first.shape[1] != x.shape[-1]:
        raise ValueError(
            f"moe: {name} must be [experts, d, f], with x's d of {x.shape[-1]}; got {first.shape}."
        )
    experts, d, f = first.shape
    for other, w in others:
        if w.shape != (shape := (experts, f, d) if other == "w_down" else first.shape):
            raise ValueError(f"moe: {other} must be {shape} to go with {name}, {first.shape}; got {w.shape}.")


def _checked_biases(biases: Biases, stacks: Sequence[Stack | None], dtype: Any) -> list[jax.Array | None]:
    """One or None for each stack that is given, in `dtype`."""
    for name, bias, w in zip(("gate", "up", "down"), biases, stacks, strict=True):
        if bias is not None and w is None:
            raise ValueError(f"moe: {name}_bias needs w_{name}; got None. Leave it out.")
        if bias is not None and w is not None:
            check_shapes("moe", f"w_{name} is {w.shape}", **{f"{name}_bias": (bias, w.shape[::2])})
    return [b if b is None else b.astype(dtype) for b, w in zip(biases, stacks, strict=True) if w is not None]


def _mixed_bias(ids: jax.Array, weights: jax.Array, bias: jax.Array) -> jax.Array:
    """Each token's weighted sum of its experts' rows of `bias`, as one small GEMM."""
    shares = jnp.where(jax.nn.one_hot(ids, len(bias), dtype=bool), weights[..., None], 0).sum(-2)
    return matmul(shares.astype(bias.dtype), bias)


@functools.partial(jax.jit, static_argnums=0)
def _moe(
    activation: Activation,
    captured: Sequence[jax.Array],
    biases: Biases,
    x: jax.Array,
    ids: Any,
    weights: Any,
    *given: Any,
) -> jax.Array:
    ids, weights = jnp.asarray(ids), jnp.asarray(weights)
    named = {name: w for name, w in zip(("w_gate", "w_up", "w_down"), given, strict=True) if w is not None}
    _check(x, ids, weights, named)
    x, *matrices = promoted("moe", x=x, **named)
    weights = weights.astype(wide_dtype("moe", x=x, expert_weights=weights))
    # Before the cast, which would wrap a large id into range.
    limit = min(matrices[0].shape[0], jnp.iinfo(ids.dtype).max)
    ids = jnp.where((ids >= 0) & (ids <= limit), ids.astype(jnp.int32), -1)
    has_quantized = any(map(is_quantized, matrices))
    *biases, down_bias = _checked_biases(biases, given, x.dtype)
    present = jax.tree.leaves(biases)
    biases = [jnp.zeros_like(present[0]) if bias is None else bias for bias in biases] if present else []

    def on_one_device(
        x: jax.Array,
        ids: jax.Array,
        weights: jax.Array,
        experts: jax.Array,
        own: Sequence[Stack],
        captured: Any,
        biases: Biases,
    ) -> Args:
        ids -= first_index(experts)
        ids = jnp.where(ids < 0, len(experts), jnp.minimum(ids, len(experts)))
        weights = jnp.where(ids < len(experts), weights, 0)
        gpu = current_request().target  # Others than Hopper have the grouped GEMMs, but none that is fused.
        if activations.unsupported_reason(activation) or (gpu and not gpu.is_hopper):
            return (_in_parts(_expert(activation, captured), x, ids, weights, *own, biases=biases),)
        return apply((QuantizedMoe if has_quantized else Moe)(activation), x, ids, weights, *own, *biases)

    rows, f = (*range(x.ndim - 1), None), None if has_quantized else "f"
    stacks = [*(axes(w, "group", None, f) for w in matrices[:-1]), axes(matrices[-1], "group", f, None)]
    inputs = [rows, *[(*rows[:-1], "slot")] * 2, ("group",), *itertools.chain(*stacks), *unsplit(captured)]
    inputs += [("group", f)] * len(biases)
    args = x, ids, weights, indices_along(matrices[0]), matrices, captured, biases
    (y,) = on_shards(on_one_device, lambda: ShardingRule(inputs, [rows]), args)
    return y if down_bias is None else y + _mixed_bias(ids, weights, down_bias)


def moe(
    x: Float[Array, "... d"],
    expert_ids: Integer[ArrayLike, "... top_k"],
    expert_weights: Float[ArrayLike, "... top_k"],
    w_gate: Float[Array, "experts d f"] | QuantizedArray | None,
    w_up: Float[Array, "experts d f"] | QuantizedArray,
    w_down: Float[Array, "experts f d"] | QuantizedArray,
    *,
    activation: ActivationFunction = jax.nn.silu,
    gate_bias: Float[Array, "experts f"] | None = None,
    up_bias: Float[Array, "experts f"] | None = None,
    down_bias: Float[Array, "experts d"] | None = None,
) -> Float[Array, "... d"]:
    """For each token, `Σ weight · (activation(x @ w_gate[id]) * (x @ w_up[id])) @ w_down[id]` over its ids.

    `activation` is as for `norm_mlp`. With None as `w_gate`, it is applied to `x @ w_up[id]` alone.
    A bias is added to its GEMM's result, in that dtype.

    Experts have no capacity, so any routing is served in full. An id that is negative or too large adds
    nothing, whatever its weight: that is how to skip a padding token, or an expert on another device.
    Sums run in at least float32 and in a fixed order. The result has the dtype that `x` and the matrices
    promote to, in which neither the routing weights nor matrices from `jax.vmap(quantize)` take part.

    >>> w = jnp.array([10.0, 20.0]).reshape(2, 1, 1)
    >>> moe(jnp.full((1, 1), 2.0), jnp.array([[1, 0]]), jnp.array([[0.5, 1.0]]), w, w, 1 / w).tolist()
    [[80.0]]
    """
    stacks = w_gate, w_up, w_down
    dtype = jnp.result_type(x, *(w for w in stacks if w is not None and not is_quantized(w)))
    traced, captured = trace_activation("moe", activation, gated=w_gate is not None, dtype=dtype)
    return _moe(traced, captured, (gate_bias, up_bias, down_bias), x, expert_ids, expert_weights, *stacks)
