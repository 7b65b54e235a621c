"""Consecutive fused layers and norms of a decoding step as one op, whose kernel is one launch."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.gemm.skinny import chain
from pallas_kernels.gemm.skinny.links import Link
from pallas_kernels.layers import decode
from pallas_kernels.target import Target
from xtrain_jax.dispatch.op import Args
from xtrain_jax.dispatch.primitive import Call, CompositeOp, apply
from xtrain_jax.ops.layers.layer import DecodeVariant, FusedLayer
from xtrain_jax.ops.norm import PostRmsNorm, RmsNorm

type Chainable = FusedLayer | RmsNorm


def chainable(call: Call) -> Chainable | None:
    """The op of a call that may be part of a chain."""
    gpu = call.request.target
    if not (gpu and gpu.is_hopper) or any(not x.sharding.mesh.empty for x in call.in_avals):
        return None
    if isinstance(op := call.route.variant, DecodeVariant):
        return op.layer
    if call.route.name == "xla" or not isinstance(op, RmsNorm) or type(op) not in (RmsNorm, PostRmsNorm):
        return None
    *rows, weight = call.in_avals
    has_bias = len(rows) != op.first_weight
    is_bfloat16 = op.dtype == jnp.bfloat16 and all(x.dtype == op.dtype and x.size for x in rows)
    return op if is_bfloat16 and not has_bias and weight.dtype.itemsize <= 4 else None


class Wire(NamedTuple):
    """An op's argument number `argument` is the chain's output number `output`, reshaped to `shape`."""

    argument: int
    output: int
    shape: tuple[int, ...]


def _with(args: Args, changes: dict[int, Any]) -> Args:
    return tuple(changes.get(i, x) for i, x in enumerate(args))


@dataclasses.dataclass(frozen=True)
class LayerChain(CompositeOp):
    """Takes a blank workspace and each op's arguments, with None for its `wires`.

    It gives a blank workspace, and then the outputs of all the ops.
    """

    name = "chain of thin layers"

    ops: tuple[Chainable, ...]
    wires: tuple[tuple[Wire, ...], ...]

    def _outputs(self, args: Sequence[Args], run: Callable[..., Sequence[jax.Array]]) -> list[jax.Array]:
        """`run` takes an op, all its arguments, and those that are wired as they were before the reshape."""
        outputs: list[jax.Array] = []
        for op, wires, given in zip(self.ops, self.wires, args, strict=True):
            whole = _with(given, {x.argument: outputs[x.output].reshape(x.shape) for x in wires})
            outputs += run(op, whole, {x.argument: outputs[x.output] for x in wires})
        return outputs

    def composed(self, workspace: jax.Array, *args: Args) -> Args:
        return workspace, *self._outputs(args, lambda op, whole, _: apply(op, *whole))

    def _on_links(self, args: Sequence[Args], run_link: Callable[[Link], Any]) -> list[jax.Array]:
        """The outputs. A link's operands are the very arrays that `run_link` gave for earlier ones."""

        def run(op: Chainable, whole: Args, wired: dict[int, jax.Array]) -> Sequence[jax.Array]:
            operands = _with(op.operands(whole), wired)
            if isinstance(op, RmsNorm):
                return [run_link(decode.norm_link(operands[-1], op.eps, *operands[:-1]))]
            return op.decode_kernel(*operands, run_link=run_link)

        return self._outputs(args, run)

    def links(self, args: Sequence[Args]) -> tuple[list[Link], list[Any]]:
        """The links, and for each a placeholder for its result, which later links take as an operand."""
        links, stand_ins = [], []

        def record(link: Link) -> Any:
            links.append(link)
            stand_ins.append(jax.tree.map(lambda y: jnp.full(y.shape, jnp.nan, y.dtype), link.out_type))
            return stand_ins[-1]

        self._on_links(args, record)
        return links, stand_ins

    def unsupported_reason(self, target: Target, *avals: Any) -> str | None:
        leaves, tree = jax.tree.flatten(avals[1:])
        return (
            "its weights do not fit the registers" if workspace_columns(self, tree, *leaves) is None else None
        )

    def kernel(self, workspace: jax.Array, *args: Args) -> Sequence[jax.Array]:
        results, blank = chain.run(*self.links(args), workspace)
        each = iter(results)
        return blank, *self._on_links(args, lambda _: next(each))


@functools.lru_cache(maxsize=256)
def workspace_columns(op: LayerChain, tree: Any, *avals: Any) -> int | None:
    """For the ops' arguments, flattened. It is 0 for a single link, and None if any does not fit a chain."""
    found: list[int | None] = []

    def measure(*leaves: jax.Array) -> None:
        links, _ = op.links(tree.unflatten(leaves))
        found.append(
            chain.workspace_columns(links) * (len(links) > 1) if all(x.fits for x in links) else None
        )

    with jax.numpy_dtype_promotion("standard"):
        jax.eval_shape(measure, *avals)
    return found[0]
