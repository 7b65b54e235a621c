"""What the fused layers share: the residual stream, and an op whose arguments have names and may be absent.

Each layer is written once from the single ops, as `composed`. That is its plain-JAX form, and it is what
runs, on those ops' kernels, when the fused kernels do not suit the inputs.
"""

import abc
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.hijax import ShapedArray
from jaxtyping import Array, Float

from pallas_kernels.formulas.dtypes import accumulation_dtype
from pallas_kernels.layers.folded_norm import FoldedNorm, normed
from pallas_kernels.layers.fp8 import Fp8Normed
from pallas_kernels.target import Target
from xtrain_jax.dispatch import routing
from xtrain_jax.dispatch.backward import Gradients
from xtrain_jax.dispatch.checks import RowOp, not_hopper
from xtrain_jax.dispatch.op import Apply, Arrays, Op, ShardingRule
from xtrain_jax.dispatch.sharding import pieces
from xtrain_jax.ops.layers import fp8 as fp8_ops
from xtrain_jax.ops.norm import rms_norm
from xtrain_jax.weights.fp8 import apply, without_codes
from xtrain_jax.weights.protocol import Weight, project

type Named = dict[str, Any]

FEWEST_TOKENS = 512  # Fewer do not repay a pass over the weights, nor fill the card without a split sum.


class Stream(NamedTuple):
    """A residual stream, with the mean square of each token's values for the norm that reads it next.

    The layer that writes the stream measures it in passing. Gradients flow through `values` alone.
    """

    values: Float[Array, "*tokens d"]
    mean_square: Float[Array, "*tokens"]

    @classmethod
    def of(cls, values: "Float[Array, '*tokens d'] | Stream") -> "Stream":
        """Measures an array, to start a stream."""
        if not isinstance(values, Stream):
            x = jnp.asarray(values)
            return cls(x, jnp.square(lax.stop_gradient(x).astype(accumulation_dtype(x.dtype))).mean(-1))
        x, mean_square = values
        if mean_square.shape != x.shape[:-1]:
            raise ValueError(
                f"A Stream of values {x.shape} must have a mean_square of shape {x.shape[:-1]}; "
                f"got {mean_square.shape}. After changing the values, measure them with Stream.of(values)."
            )
        return cls(x, lax.stop_gradient(mean_square).astype(accumulation_dtype(x.dtype)))


def values_of(stream: jax.Array | Stream) -> jax.Array:
    return stream.values if isinstance(stream, Stream) else stream


def in_form_of(given: jax.Array | Stream, values: jax.Array, mean_square: jax.Array) -> jax.Array | Stream:
    return Stream(values, lax.stop_gradient(mean_square)) if isinstance(given, Stream) else values


def check_shapes(op: str, reason: str, **arguments: tuple[Any, tuple[int, ...]]) -> None:
    """Each argument is an array, or None, and the shape that it must have."""
    for name, (x, shape) in arguments.items():
        if x is not None and x.shape != shape:
            raise ValueError(f"{op}: {name} must have shape {shape}, as {reason}; got {x.shape}.")


def check_matrix(op: str, name: str, w: Any, x: jax.Array) -> None:
    if x.ndim == 0 or len(w.shape) != 2 or w.shape[0] != x.shape[-1]:
        raise ValueError(f"{op}: x must be [..., d] and {name} [d, outputs]; got {x.shape} and {w.shape}.")


def takes_kernel(op: Op, args: Sequence[jax.Array]) -> bool:
    """Whether `apply` would run the kernel. It does not raise, as the single ops may have theirs."""
    request, avals = routing.current_request(), [*map(jax.typeof, args)]
    if request.target is None or op.unsupported_reason(request.target, *avals):
        return False
    return routing.choose(op, request, avals).name != "xla"


def tiles_unsupported_reason(target: Target, matrices: Sequence[ShapedArray]) -> str | None:
    """Why TMA and the tensor cores cannot take `matrices` as they are."""
    if reason := not_hopper(target):
        return reason
    if {x.dtype.name for x in matrices} not in ({"bfloat16"}, {"float16"}):
        return "it takes matrices that are all bfloat16 or all float16"
    if any(x.shape[-1] % 8 or not x.size for x in matrices):
        return "it takes widths that are multiples of 8"
    return None


@dataclasses.dataclass(frozen=True)
class Layer(RowOp):
    """Takes the arguments in `names`, the first of which is "x". Its kernels see the tokens as one axis."""

    by_token: ClassVar[frozenset[str]]  # the arguments with x's leading axes; the others are weights
    sixteen_bit: ClassVar[frozenset[str]]  # the arguments that tensor cores or TMA read

    names: tuple[str, ...] = dataclasses.field(default=(), kw_only=True)
    fp8: bool = dataclasses.field(default=False, kw_only=True)

    @abc.abstractmethod
    def composed(self, **args: Any) -> Arrays:
        """The layer, from single ops."""

    @abc.abstractmethod
    def forward(self, args: Named, keep: bool) -> tuple[Arrays, Arrays]:
        """The outputs and, with `keep`, what else `gradients` needs."""

    @abc.abstractmethod
    def gradients(self, args: Named, outputs: Arrays, kept: Arrays, cotangents: Arrays) -> Named:
        """The gradients by name. XLA drops the kernels of those that nobody wants."""

    def kept_widths(self, args: Named) -> Sequence[int]:
        """The last axis of each array that `forward` keeps."""
        return ()

    def __call__(self, **args: Any) -> Arrays:
        """By the fused kernels if they suit, and else by the single ops, each routed in its turn."""
        given = {name: x for name, x in args.items() if x is not None}
        op, values = dataclasses.replace(self, names=tuple(given)), without_codes([*given.values()])
        fuses = all(isinstance(x, jax.Array) for x in values) and takes_kernel(op, values)
        return apply(op, *given.values()) if fuses else self.composed(**given)

    def named(self, args: Sequence[Any]) -> Named:
        return dict(zip(self.names, args, strict=True))

    def flat(self, args: Arrays) -> Named:
        """The arguments by name, with the tokens as one axis."""
        rank = args[0].ndim - 1
        return {n: merged(x, rank) if n in self.by_token else x for n, x in self.named(args).items()}

    def reference(self, *args: jax.Array) -> Arrays:
        with routing.implementation("xla"):
            return self.composed(**self.named(args))

    def kernel(self, *args: jax.Array) -> Arrays:
        return unmerged(self.forward(self.flat(args), keep=False)[0], args[0])

    def unsupported_reason(self, target: Target, *avals: ShapedArray) -> str | None:
        args = self.named(avals)
        first_whole = {name: (avals[0].ndim - 1) * (name in self.by_token) for name in args}
        if any(pieces(x, axis) > 1 for name, x in args.items() for axis in range(first_whole[name], x.ndim)):
            return "it takes arrays that are split over devices only by token"
        if any(x.dtype == jnp.float64 for x in avals):
            return "it computes in float32"
        matrices = [args[name] for name in self.sixteen_bit & args.keys()]
        return tiles_unsupported_reason(target, matrices) or (
            fp8_ops.unsupported_reason(target, *matrices) if self.fp8 else None
        )

    def describe(self, *avals: Any) -> str:
        return super().describe(*avals) + " in fp8" * self.fp8

    def norm(self, args: Named, matrix: str, eps: float, *, backwards: bool = False) -> FoldedNorm:
        """For the 16-bit kernels, the norm in front of the argument named `matrix`."""
        norm = normed(args["x"], args["mean_square"], args["norm_weight"], args[matrix], eps)
        return norm.in_range() if backwards else norm

    def fp8_norm(self, args: Named, matrix: str, eps: float) -> Fp8Normed:
        """The same for the fp8 kernels."""
        return Fp8Normed(args["x"], args["norm_weight"], args[matrix], eps)

    def normed_projection(
        self, x: jax.Array, weight: jax.Array, w: Weight, bias: Any, eps: float
    ) -> jax.Array:
        """`rms_norm(x, weight) @ w + bias`, from single ops."""
        dtype = jnp.result_type(x, w) if isinstance(without_codes(w), jax.Array) else x.dtype
        return (fp8_ops.project if self.fp8 else project)(rms_norm(x, weight, eps=eps, dtype=dtype), w, bias)

    def slower_reason(self, *avals: ShapedArray) -> str | None:
        x = avals[0]
        on_a_device = math.prod(size // pieces(x, axis) for axis, size in enumerate(x.shape[:-1]))
        return "the single ops are faster on so few tokens" if on_a_device < FEWEST_TOKENS else None

    def shared(self, count: int) -> Sequence[bool]:
        return [name not in self.by_token for name in self.names]

    def sharding_rule(self, *avals: ShapedArray) -> ShardingRule:
        return token_signature(self, avals, self.shared(len(avals)))

    def keeping(self, perturbed: Sequence[bool]) -> Op | None:
        return Keeping(self)

    def backward(
        self, apply: Apply, args: Arrays, outputs: Arrays, cotangents: Arrays, wanted: Sequence[bool]
    ) -> Sequence[jax.Array | None]:
        backward = _Gradients(self, tuple(wanted), len(cotangents))
        return backward.by_argument(apply, *args, *cotangents, *map(lax.stop_gradient, outputs))


def merged(x: jax.Array, rank: int) -> jax.Array:
    return x.reshape(-1, *x.shape[rank:])


def unmerged(arrays: Sequence[jax.Array], like: jax.Array) -> Arrays:
    return tuple(y.reshape(*like.shape[:-1], *y.shape[1:]) for y in arrays)


def token_signature(op: RowOp, avals: Sequence[ShapedArray], shared: Sequence[bool]) -> ShardingRule:
    """Only the tokens may be split, and every output has them."""
    tokens = range(avals[0].ndim - 1)

    def axes(x: Any, is_shared: bool = False) -> tuple[int | None, ...]:
        return tuple(i if i in tokens and not is_shared else None for i in range(x.ndim))

    return ShardingRule([*map(axes, avals, shared)], [*map(axes, jax.eval_shape(op.reference, *avals))])


@dataclasses.dataclass(frozen=True)
class Keeping(RowOp):
    """The layer, and what its backward kernels need. The plain backward pass needs none of that."""

    layer: Layer

    @property
    def name(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.layer.name

    def reference(self, *args: jax.Array) -> Arrays:
        blank = jnp.zeros_like(args[0][..., :1])
        kept = (
            jnp.broadcast_to(blank, (*blank.shape[:-1], n))
            for n in self.layer.kept_widths(self.layer.named(args))
        )
        return *self.layer.reference(*args), *kept

    def kernel(self, *args: jax.Array) -> Arrays:
        outputs, kept = self.layer.forward(self.layer.flat(args), keep=True)
        return unmerged((*outputs, *kept), args[0])

    def sharding_rule(self, *avals: ShapedArray) -> ShardingRule:
        return token_signature(self, avals, self.shared(len(avals)))

    def unsupported_reason(self, target: Target, *avals: ShapedArray) -> str | None:
        return self.layer.unsupported_reason(target, *avals)

    def shared(self, count: int) -> Sequence[bool]:
        return self.layer.shared(count)

    def describe(self, *avals: Any) -> str:
        return self.layer.describe(*avals)


@dataclasses.dataclass(frozen=True)
class _Gradients(Gradients[Layer]):
    """After the layer's arguments and its `count` cotangents, it takes all that `Keeping` gave."""

    count: int

    def kernel(self, *args: jax.Array) -> Arrays:
        layer, n, count = self.forward, len(self.wanted), self.count
        rest = tuple(merged(x, args[0].ndim - 1) for x in args[n:])
        found: Mapping[str, jax.Array] = layer.gradients(
            layer.flat(args[:n]), rest[count : 2 * count], rest[2 * count :], rest[:count]
        )
        wanted = self.select(layer.named(args[:n]).items())
        gradients = tuple(found[name].reshape(x.shape).astype(x.dtype) for name, x in wanted)
        # XLA would put off the weights' gradients for many layers, and keep all their operands meanwhile.
        return lax.optimization_barrier(gradients)

    def sharding_rule(self, *avals: ShapedArray) -> ShardingRule:
        inputs, _ = token_signature(self, avals, self.shared(len(avals)))
        return ShardingRule(inputs, self.select(inputs))

    def unsupported_reason(self, target: Target, *avals: ShapedArray) -> str | None:
        return self.forward.unsupported_reason(target, *avals[: len(self.wanted)])

    def describe(self, *avals: Any) -> str:
        return self.forward.describe(*avals[: len(self.wanted)])
