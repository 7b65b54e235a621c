"""Finds the consecutive fused layers and norms of a decoding step, in any model, and runs them as chains."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from pallas_kernels.primitives import polling
from xtrain_jax.dispatch import routing
from xtrain_jax.dispatch.primitive import Call, apply
from xtrain_jax.ops.layers.chain import LayerChain, Wire, chainable, workspace_columns
from xtrain_jax.ops.layers.mlp import NormMlp
from xtrain_jax.ops.layers.qkv import NormQkv
from xtrain_jax.rewrite.evaluation import Evaluator, Values
from xtrain_jax.rewrite.graph import Graph
from xtrain_jax.rewrite.nodes import Node

_NO_OPS = LayerChain((), ())


def _call(node: Node) -> Call | None:
    return next((x for x in node.params.values() if isinstance(x, Call)), None)


@dataclasses.dataclass(frozen=True)
class _Chain:
    """Calls of which each reads the last one's result.

    Attributes:
      args: each call's arguments as nodes, with None for those that are outputs of the chain.
      firsts: the number of each call's first output, and then how many there are.
      columns: of the workspace. With none, the chain would be a single launch anyway.
    """

    nodes: tuple[Node, ...] = ()
    op: LayerChain = _NO_OPS
    args: tuple[Any, ...] = ()
    firsts: tuple[int, ...] = (0,)
    columns: int = 0

    @property
    def rows(self) -> int:
        return self.args[0][0].size // self.args[0][0].shape[-1]

    def output_number(self, node: Any) -> int | None:
        """Of the output that `node` is, but for its shape."""
        if not isinstance(node, Node):
            return None
        if node.op == "reshape" and node.params.get("dimensions") is None:
            return self.output_number(node.inputs[0])
        if node.op == "output" and node.inputs[0] in self.nodes:
            return self.firsts[self.nodes.index(node.inputs[0])] + node.params["index"]
        return None

    def extended(self, node: Node) -> "_Chain | None":
        """With `node` at its end, if one kernel can run them all."""
        if not (call := _call(node)) or not (op := chainable(call)):
            return None
        args = call.tree.unflatten(node.inputs)
        numbers = {
            i: n for i, x in enumerate(args[: op.first_weight]) if (n := self.output_number(x)) is not None
        }
        outside = tuple(None if i in numbers else x for i, x in enumerate(args))
        if self.nodes and (
            isinstance(self.op.ops[-1], NormQkv)  # Its heads are not one matrix.
            or numbers.get(0) != self.firsts[-2]
            or args[0].size != self.rows * args[0].shape[-1]
            or any(self.output_number(x) is not None for x in jax.tree.leaves(outside))
        ):
            return None
        wires = tuple(Wire(i, n, args[i].shape) for i, n in numbers.items())
        longer = LayerChain((*self.op.ops, op), (*self.op.wires, wires))
        leaves, tree = jax.tree.flatten((*self.args, outside))
        if (columns := workspace_columns(longer, tree, *(x.aval for x in leaves))) is None:
            return None
        firsts = *self.firsts, self.firsts[-1] + len(call.out_aval)
        return _Chain((*self.nodes, node), longer, (*self.args, outside), firsts, columns)


def _drop_mean_squares(block: list[Node]) -> None:
    """Gives zeros as the mean squares of each decoding layer, whose kernel computes its own.

    The ops that made them from the layer's input would otherwise end a chain.
    """
    for node in [*block]:
        if not (call := _call(node)) or not isinstance(chainable(call), NormQkv | NormMlp):
            continue
        if (given := call.tree.unflatten(node.inputs)[1]) is not None:
            block.insert(0, Node("input", (), given.aval, 0, block, value=np.zeros(given.shape, given.dtype)))
            node.inputs = [block[0] if i == 1 else x for i, x in enumerate(node.inputs)]


def _find_chains(block: list[Node]) -> tuple[list[_Chain], list[Node]]:
    """The chains, and the nodes reordered so that all that a chain reads from outside comes before it.

    The nodes of the chain being built are `deferred`, until another call or a reader of its results ends it.
    """
    chains, order, deferred = [_Chain()], [], []
    for node in block:
        reads = node.op == "return" or node.bodies or any(x in deferred for x in node.inputs)
        if longer := chains[-1].extended(node):
            chains[-1] = longer
        elif (reads or _call(node)) and chains[-1].output_number(node) is None:
            order, deferred = order + deferred, []
            chains.append(_Chain().extended(node) or _Chain())
        is_in_chain = node in chains[-1].nodes or chains[-1].output_number(node) is not None
        (deferred if is_in_chain else order).append(node)
    return [chain for chain in chains if chain.columns], order


class _ChainEvaluator(Evaluator):
    """Each chain takes its blank workspace from the one before."""

    def __init__(self, graph: Graph) -> None:
        _drop_mean_squares(graph.block)
        super().__init__(graph)
        self.chains, self.order = _find_chains([node for node in graph.block if node in self._needed])
        self._starts = {chain.nodes[0]: i for i, chain in enumerate(self.chains)}
        self._results, self._workspaces = dict[Node, Any](), dict[int, jax.Array]()

    def _launch(self, i: int, values: Values) -> None:
        chain, rows = self.chains[i], self.chains[i].rows
        if rows not in self._workspaces:
            self._workspaces[rows] = polling.blank((rows, max(each.columns for each in self.chains)))
        args = jax.tree.map(values.__getitem__, chain.args)
        self._workspaces[rows], *outputs = apply(chain.op, self._workspaces[rows], *args)
        for node, (first, end) in zip(chain.nodes, itertools.pairwise(chain.firsts), strict=True):
            self._results[node] = outputs[first:end]

    def value(self, node: Node, values: Values) -> Any:
        if node in self._starts:
            self._launch(self._starts[node], values)
        return self._results[node] if node in self._results else super().value(node, values)


def chained[T](function: Callable[[], T]) -> T:
    """`function()`, with consecutive decoding layers in one launch where their weights are small enough."""
    setting, target = routing.current_request()
    if setting == "xla" or target is None or not target.is_hopper:
        return function()
    jaxpr, types = jax.make_jaxpr(function, return_shape=True)()
    evaluator = _ChainEvaluator(Graph(jaxpr))
    return jax.tree.structure(types).unflatten(evaluator.run(evaluator.order, {}))
