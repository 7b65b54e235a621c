"""What an op must say about itself for `primitive.apply` to route, differentiate, batch and shard it."""

import abc
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import jax

from pallas_kernels.target import Target

type Arrays = tuple[jax.Array, ...]
type Args = tuple[Any, ...]  # Each is an array, None, or a pytree such as a quantised matrix.
type Axes = tuple[Hashable | None, ...]


class ShardingRule(NamedTuple):
    """Names for the axes of each leaf of the arguments and of the outputs, as in `einsum`.

    Axes of one name are split over devices alike, and a name that an output lacks is summed over.
    An axis named `None` must be whole on each device.
    """

    inputs: Sequence[Axes]
    outputs: Sequence[Axes]


def unsplit(tree: Any) -> list[Axes]:
    """For a `ShardingRule`: every leaf of `tree` must be whole on each device."""
    return [(None,) * leaf.ndim for leaf in jax.tree.leaves(tree)]


def describe(x: Any) -> str:
    """An argument's type, as `explain` and error messages show it. A `Matrix` describes itself."""
    return x.describe() if hasattr(x, "describe") else f"{x.dtype.name}{list(x.shape)}"


class Op(abc.ABC):
    """One function of pytrees of arrays, in plain JAX and as a kernel.

    Subclasses are frozen dataclasses whose fields are the static options. Methods take the arguments, or
    their abstract values, positionally, and outputs are a tuple. `kernel`, `fwd`, `bwd` and `batch` see one
    device's shards. The last three run under the `implementation` setting of the original call.
    """

    name: ClassVar[str]
    provider: ClassVar[Literal["pallas", "cudnn", "cublas"]] = "pallas"  # whose code `kernel` launches
    # Whether the XLA route too takes `fwd` and `bwd`, because JAX's derivative would break the contract.
    own_backward: ClassVar[bool] = False
    # In a program that donates fewer elements than this, the reference form takes the kernel's place.
    donated: int = 0

    @abc.abstractmethod
    def reference(self, *args: Any) -> Args:
        """The plain-JAX form: the XLA route, and the source of output types and forward-mode derivatives."""

    def variants(self, target: Target) -> Sequence["Op"]:
        """The ops whose kernels compute this function, in order of preference. The first that suits runs."""
        return (self,)

    def unsupported_reason(self, target: Target, *avals: Any) -> str | None:
        """Why the kernel cannot take these inputs on `target`, or None if it can."""
        return "it has no kernel"

    def slower_reason(self, *avals: Any) -> str | None:
        """Why XLA is the faster for these inputs, though the kernel could take them. Only `auto` asks."""
        return None

    def operands(self, args: Args) -> Args:
        """The arguments in the form that `kernel` takes."""
        return args

    def kernel(self, *args: Any) -> Sequence[Any]:
        """The same function as `reference`, on Pallas.

        No argument is empty, as those go to `reference`. Each output is reshaped to the shape of its type.
        """
        raise NotImplementedError(self.name)

    def output_types(self, *args: Any) -> Args:
        """The shapes and dtypes of the outputs, however the arguments are sharded."""
        types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args)
        return jax.eval_shape(self.reference, *types)

    def sharding_rule(self, *avals: Any) -> ShardingRule | None:
        """Which axes may be split over devices. None leaves that to JAX, and is only for the XLA route."""
        return ShardingRule(unsplit(avals), unsplit(self.output_types(*avals)))

    def fwd(self, args: Args, perturbed: Sequence[bool]) -> tuple[Args, Args] | None:
        """As in `jax.custom_vjp`, the outputs and the residuals. None runs the op and keeps its outputs."""
        return None

    def bwd(self, args: Args, residuals: Args, cotangents: Args, wanted: Sequence[bool]) -> Sequence[Any]:
        """The gradient of each `wanted` argument. Build it with `apply`, so that it has rules in turn.

        For an argument that is a pytree, a bare array is the gradient of its first leaf.
        """
        return jax.vjp(self.reference, *args)[1](cotangents)

    def batch(self, args: Args, mapped: Sequence[bool]) -> Args | None:
        """The op over a new first axis of the `mapped` arguments, in one call. None asks for a loop."""
        return None

    def describe(self, *avals: Any) -> str:
        """The inputs, as `explain` and error messages show them."""
        return ", ".join(map(describe, jax.tree.leaves(avals, lambda x: hasattr(x, "describe"))))
