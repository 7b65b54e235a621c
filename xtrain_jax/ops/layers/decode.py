"""The fused layers on a few tokens, as in decoding: each product is one launch that streams its weights.

Here a matrix may be quantised. The backward pass is that of the layer's single ops.
"""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.hijax import ShapedArray

from pallas_kernels.formulas import angles
from pallas_kernels.gemm.skinny.heuristics import MAX_ROWS
from pallas_kernels.layers import decode as kernels
from pallas_kernels.target import Target
from xtrain_jax.dispatch import routing
from xtrain_jax.dispatch.checks import RowOp, not_hopper
from xtrain_jax.dispatch.op import Apply, Arrays, ShardingRule
from xtrain_jax.dispatch.primitive import apply
from xtrain_jax.dispatch.sharding import pieces
from xtrain_jax.ops.layers.layer import Layer, Named, Stream, merged, takes_kernel, token_signature, unmerged
from xtrain_jax.weights import stacked
from xtrain_jax.weights.fp8 import without_codes
from xtrain_jax.weights.prefetched import Queued
from xtrain_jax.weights.quantized import QuantizedArray


def _queued(w: jax.Array | QuantizedArray | Queued) -> Queued:
    return w if isinstance(w, Queued) else Queued(w)


def _linear(
    x: jax.Array, weight: jax.Array | QuantizedArray | Queued, **options: Any
) -> kernels.SkinnyLinear:
    queued = _queued(weight)
    w = stacked.for_kernels(queued.matrix)
    options |= dict(outputs=queued.shape[1], ahead=jax.tree.leaves(queued.following))
    if stacked.is_quantized(queued.matrix):
        return kernels.SkinnyLinear(x, w.codes, scales=w.scales, group=w.group, **options)
    return kernels.SkinnyLinear(x, w, k_minor=queued.transposed, **options)


@dataclasses.dataclass(frozen=True)
class Thin(RowOp):
    """Takes the leaves of `layer`'s arguments, which `tree` puts together in the order of its names."""

    layer: Layer
    tree: Any
    setting: routing.Setting

    @classmethod
    def or_else(cls, layer: Layer, **args: Any) -> Arrays:
        """`layer(**args)`, by these kernels if they suit."""
        given = {name: x if layer.fp8 else without_codes(x) for name, x in args.items() if x is not None}
        if not layer.fp8 and all(isinstance(x, jax.Array | QuantizedArray | Queued) for x in given.values()):
            leaves, tree = jax.tree.flatten(tuple(given.values()))
            op = cls(dataclasses.replace(layer, names=tuple(given)), tree, routing.current_request().setting)
            if takes_kernel(op, leaves):
                return apply(op, *leaves)
        return layer(**given)

    @property
    def name(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return f"thin {self.layer.name}"

    @abc.abstractmethod
    def forward(self, args: Named) -> Arrays:
        """The layer's outputs, with the tokens as one axis."""

    def fits(self, args: Named) -> bool:
        """Whether the columns that its epilogue pairs up fall into whole tiles."""
        return True

    def _named(self, leaves: Sequence[Any]) -> Named:
        return self.layer.named(self.tree.unflatten(leaves))

    def _composed(self, setting: routing.Setting, *leaves: jax.Array) -> Arrays:
        with routing.implementation(setting):
            return self.layer.composed(**self._named(leaves))

    def reference(self, *args: jax.Array) -> Arrays:
        return self._composed("xla", *args)

    def kernel(self, *args: jax.Array) -> Arrays:
        rank, shared = args[0].ndim - 1, self.shared(len(args))
        flat = [x if is_shared else merged(x, rank) for x, is_shared in zip(args, shared, strict=True)]
        return unmerged(self.forward(self._named(flat)), args[0])

    def backward(
        self, apply: Apply, args: Arrays, outputs: Arrays, cotangents: Arrays, wanted: Sequence[bool]
    ) -> Sequence[jax.Array | None]:
        return jax.vjp(functools.partial(self._composed, self.setting), *args)[1](cotangents)

    def unsupported_reason(self, target: Target, *avals: ShapedArray) -> str | None:
        args, x, shared = self._named(avals), avals[0], self.shared(len(avals))
        queued = [_queued(args[name]) for name in self.layer.sixteen_bit & args.keys()]
        dtypes = {w.matrix.dtype.name for w in queued if not isinstance(w.matrix, QuantizedArray)}
        if reason := not_hopper(target):
            return reason
        if not all(aval.size for aval in avals) or x.size > MAX_ROWS * x.shape[-1]:
            return f"it takes 1 to {MAX_ROWS} tokens"
        if dtypes != {"bfloat16"} or any(aval.dtype.itemsize > 4 for aval in avals):
            return "it takes bfloat16, which has the range to be normed after the product"
        if not all(stacked.is_readable(w.matrix) for w in queued) or not self.fits(args):
            return "it takes groups, half heads and MLP widths that are multiples of 16"
        if any(w.transposed and isinstance(w.matrix, QuantizedArray) for w in queued):
            return "it takes quantised matrices only as [in, out]"
        for aval, is_shared in zip(avals, shared, strict=True):
            if any(pieces(aval, axis) > 1 for axis in range(0 if is_shared else x.ndim - 1, aval.ndim)):
                return "it takes arrays that are split over devices only by token"
        return None

    def shared(self, count: int) -> Sequence[bool]:
        each = zip(self.layer.shared(count), self.tree.children(), strict=True)
        return [is_shared for is_shared, argument in each for _ in range(argument.num_leaves)]

    def sharding_rule(self, *avals: ShapedArray) -> ShardingRule:
        return token_signature(self, avals, self.shared(len(avals)))

    def batch(self, apply: Apply, args: Arrays, mapped: Sequence[bool]) -> Arrays | None:
        """The slices together may be too many tokens, so the layer chooses again."""

        def choose_again(_: Any, *leaves: jax.Array) -> Arrays:
            with routing.implementation(self.setting):
                return self.or_else(self.layer, **self._named(leaves))

        return super().batch(choose_again, args, mapped)


class ThinLinear(Thin):
    def forward(self, args: Named) -> Arrays:
        linear = _linear(args["x"], args["w"], bias=args.get("bias"))
        return tuple(Stream.of(kernels.project(linear, args.get("residual"))))


class ThinMlp(Thin):
    layer: Any

    def fits(self, args: Named) -> bool:
        return args["down"].shape[0] % 16 == 0

    def forward(self, args: Named) -> Arrays:
        x, normed = args["x"], dict(norm=args["norm_weight"], eps=self.layer.eps)
        hidden = kernels.swiglu(_linear(x, args["gate_up"], bias=args.get("gate_up_bias"), **normed))
        return tuple(Stream.of(kernels.project(_linear(hidden, args["down"], bias=args.get("down_bias")), x)))


class ThinQkv(Thin):
    layer: Any

    def fits(self, args: Named) -> bool:
        return self.layer.dim in (32, 64, 128) if "q_norm" in args else self.layer.dim % 32 == 0

    def forward(self, args: Named) -> Arrays:
        x, layer = args["x"], self.layer
        qkv = kernels.queries_keys_values(
            _linear(x, args["w"], bias=args.get("bias"), norm=args["norm_weight"], eps=layer.eps),
            args["positions"],
            jnp.asarray(angles.split_constant(np.array(layer.frequencies)), jnp.float32),
            kernels.HeadNorms(args["q_norm"], args["k_norm"]) if "q_norm" in args else None,
            kv_heads=layer.kv_heads,
        )
        return *(y.reshape(len(x), -1, layer.dim) for y in qkv), x
