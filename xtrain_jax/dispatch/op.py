"""What an op must say about itself for `rules.apply` to route, differentiate, batch and shard it."""

import abc
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import jax
from jax.experimental.hijax import ShapedArray

from pallas_kernels.target import Target

type Arrays = tuple[jax.Array, ...]
type Axes = tuple[Hashable | None, ...]


class ShardingRule(NamedTuple):
    """Names for the axes of each input and output, as in `einsum`.

    Axes of one name are split over devices alike, and a name that an output lacks is summed over.
    An axis named `None` must be whole on each device.
    """

    inputs: Sequence[Axes]
    outputs: Sequence[Axes]


class Apply(Protocol):
    """`rules.apply`, held to the `implementation` setting of the call that is being transformed."""

    def __call__(self, op: "Op", /, *args: jax.Array) -> Arrays: ...


class Op(abc.ABC):
    """One function of arrays, in plain JAX and as a kernel.

    Subclasses are frozen dataclasses whose fields are the static options. Every method takes arrays
    positionally and returns a tuple. `kernel`, `backward` and `batch` see one device's shards.
    """

    name: ClassVar[str]
    provider: ClassVar[Literal["pallas", "cudnn"]] = "pallas"  # whose code `kernel` launches
    # Whether the XLA route too takes `backward`, because JAX's derivative of `reference` breaks the contract.
    own_backward: ClassVar[bool] = False

    @abc.abstractmethod
    def reference(self, *args: jax.Array) -> Arrays:
        """The plain-JAX form: the XLA route, and the source of output types and forward-mode derivatives."""

    def unsupported_reason(self, target: Target, *avals: ShapedArray) -> str | None:
        """Why the kernel cannot take these inputs on `target`, or None if it can."""
        return "it has no kernel"

    def slower_reason(self, *avals: ShapedArray) -> str | None:
        """Why XLA is the faster for these inputs, though the kernel could take them. Only `auto` asks."""
        return None

    def kernel(self, *args: jax.Array) -> Arrays:
        """The same function as `reference`, on Pallas."""
        raise NotImplementedError(self.name)

    def sharding_rule(self, *avals: ShapedArray) -> ShardingRule | None:
        """Which axes may be given in pieces. Only an op with no kernel may leave that to JAX, with None."""
        return None

    def keeping(self, perturbed: Sequence[bool]) -> "Op | None":
        """The op to run instead when the `perturbed` arguments are differentiated, if there is another.

        Its outputs are this one's, and then further ones that only this one's `backward` is given.
        """
        return None

    def backward(
        self, apply: Apply, args: Arrays, outputs: Arrays, cotangents: Arrays, wanted: Sequence[bool]
    ) -> Sequence[jax.Array | None]:
        """The cotangent of each `wanted` argument. Build it with `apply`, so that it has rules in turn."""
        del apply, outputs, wanted
        return jax.vjp(self.reference, *args)[1](cotangents)

    def batch(self, apply: Apply, args: Arrays, mapped: Sequence[bool]) -> Arrays | None:
        """The op over a new first axis of the `mapped` arguments, in one call. None asks for a loop."""
        return None

    def describe(self, *avals: Any) -> str:
        """The inputs, as `explain` and error messages show them."""
        return ", ".join(f"{aval.dtype.name}{list(aval.shape)}" for aval in avals)
