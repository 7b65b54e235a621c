"""Consecutive fused layers of a decoding step as one op, whose kernel is one launch."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.gemm.skinny import chain
from pallas_kernels.gemm.skinny.chain import ChainedGemm
from pallas_kernels.gemm.skinny.heuristics import ALL_WIDTHS
from pallas_kernels.gemm.skinny.problem import SkinnyGemm
from pallas_kernels.target import Target
from xtrain_jax.dispatch.op import Args
from xtrain_jax.dispatch.primitive import CompositeOp, apply
from xtrain_jax.ops.layers.layer import FusedLayer


class Wire(NamedTuple):
    """A layer's argument number `argument` is a chain's output number `output`, reshaped to `shape`."""

    argument: int
    output: int
    shape: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class LayerChain(CompositeOp):
    """Takes a blank workspace, arrays to prefetch, and each layer's arguments, with None for its `wires`.

    It gives a blank workspace, and then the outputs of all the layers. Each must suit its `DecodeVariant`.
    """

    name = "chain of thin layers"

    layers: tuple[FusedLayer, ...]
    wires: tuple[tuple[Wire, ...], ...]

    def _outputs(self, run: Callable[..., Sequence[jax.Array]], args: Sequence[Args]) -> list[jax.Array]:
        outputs: list[jax.Array] = []
        for layer, wires, given in zip(self.layers, self.wires, args, strict=True):
            outputs += run(layer, given, {wire: outputs[wire.output] for wire in wires})
        return outputs

    def composed(self, workspace: jax.Array, following: Any, *args: Args) -> Args:
        def run(layer: FusedLayer, given: Args, wired: dict[Wire, jax.Array]) -> Args:
            return apply(layer, *_with(given, {wire.argument: y.reshape(wire.shape) for wire, y in wired.items()}))

        return workspace, *self._outputs(run, args)

    def _decoded(self, launch: Callable[..., Any], args: Sequence[Args]) -> list[jax.Array]:
        """The outputs, if `launch` runs each GEMM. It is given the very arrays that it returned."""

        def run(layer: FusedLayer, given: Args, wired: dict[Wire, jax.Array]) -> Sequence[jax.Array]:
            merged = layer.operands(_with(given, {wire.argument: y.reshape(wire.shape) for wire, y in wired.items()}))
            return layer.decode_kernel(*_with(merged, {wire.argument: y for wire, y in wired.items()}), launch=launch)

        return self._outputs(run, args)

    def _gemms(self, args: Sequence[Args]) -> list[ChainedGemm]:
        gemms = []

        def note(name: str, gemm: SkinnyGemm, widths: tuple[int, ...] = ALL_WIDTHS) -> Any:
            result = jax.tree.map(lambda y: jnp.empty(y.shape, y.dtype), gemm.out_type)
            gemms.append(ChainedGemm(gemm, min(widths), result))
            return result

        self._decoded(note, args)
        return gemms

    @functools.lru_cache(maxsize=64)
    def workspace_columns(self, tree: Any, avals: tuple[Any, ...]) -> int | None:
        """For the layers' arguments, flattened. It is None unless they have several GEMMs, which all fit."""
        found = []

        def measure(*leaves: jax.Array) -> None:
            gemms = self._gemms(tree.unflatten(leaves))
            found.append((chain.workspace_columns(gemms) if len(gemms) > 1 else 0) if all(gemm.fits for gemm in gemms) else None)

        jax.eval_shape(measure, *avals)
        return found[0]

    def unsupported_reason(self, target: Target, *avals: Any) -> str | None:
        return None

    def kernel(self, workspace: jax.Array, following: Any, *args: Args) -> Sequence[jax.Array]:
        results, blank = chain.run(self._gemms(args), workspace, following)
        each = iter(results)
        return blank, *self._decoded(lambda *_: next(each), args)


def _with(args: Args, changes: dict[int, Any]) -> Args:
    return tuple(changes.get(i, x) for i, x in enumerate(args))
