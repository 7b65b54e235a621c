"""Finds the consecutive fused layers of a decoding step, whatever the model, and runs them as chains."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from pallas_kernels.primitives import polling
from xtrain_jax.dispatch import routing
from xtrain_jax.dispatch.primitive import Call, apply
from xtrain_jax.ops.layers.chain import LayerChain, Wire
from xtrain_jax.ops.layers.layer import DecodeVariant
from xtrain_jax.ops.layers.qkv import NormQkv
from xtrain_jax.rewrite.evaluation import Evaluator, Values
from xtrain_jax.rewrite.graph import Graph
from xtrain_jax.rewrite.nodes import Node

KNOBS = []
_UNCHANGED = ("reshape", "stop_gradient")


def _thin_call(node: Node) -> Call | None:
    calls = (x for x in node.params.values() if isinstance(x, Call))
    return next((call for call in calls if isinstance(call.route.variant, DecodeVariant)), None)


@dataclasses.dataclass(frozen=True)
class _Run:
    """Calls of thin layers with nothing between them, and each one's arguments that lie outside the run."""

    nodes: tuple[Node, ...] = ()
    op: LayerChain = LayerChain((), ())
    args: tuple[Any, ...] = ()
    firsts: tuple[int, ...] = (0,)  # the number of each call's first output
    columns: int = 0

    def output_number(self, node: Any) -> int | None:
        """Of the output that `node` is, but for its shape."""
        while isinstance(node, Node) and node.op in _UNCHANGED and node.params.get("dimensions") is None:
            node = node.inputs[0]
        if isinstance(node, Node) and node.op == "output" and node.inputs[0] in self.nodes:
            return self.firsts[self.nodes.index(node.inputs[0])] + node.params["index"]
        return None

    def extended(self, node: Node) -> "_Run | None":
        """With `node` at its end, if that is a layer which reads the run's last, and one kernel takes them all."""
        if (call := _thin_call(node)) is None:
            return None
        layer, args = call.route.variant.layer, call.tree.unflatten(node.inputs)
        wires = tuple(Wire(i, n, x.shape) for i, x in enumerate(args) if (n := self.output_number(x)) is not None)
        outside = tuple(None if self.output_number(x) is not None else x for x in args)
        if self.nodes and (
            isinstance(self.op.layers[-1], NormQkv)
            or self.output_number(args[0]) != self.firsts[-2]
            or any(wire.argument >= layer.first_weight for wire in wires)
            or any(self.output_number(x) is not None for x in jax.tree.leaves(outside))
        ):
            return None
        op, args = LayerChain((*self.op.layers, layer), (*self.op.wires, wires)), (*self.args, outside)
        leaves, tree = jax.tree.flatten(args)
        if (columns := op.workspace_columns(tree, tuple(x.aval for x in leaves))) is None:
            return None
        return _Run((*self.nodes, node), op, args, (*self.firsts, self.firsts[-1] + len(call.out_aval)), columns)

    def matrices(self) -> list[Node]:
        """The arrays of its weights, in the order that it reads them."""
        pairs = zip(self.op.layers, self.args, strict=True)
        weights = [args[i] for layer, args in pairs for i in layer.matrices if i >= layer.first_weight]
        return [w.matrix for w in weights if isinstance(getattr(w, "matrix", None), Node)]


def _runs(block: list[Node]) -> list[_Run]:
    """Also reorders `block`, so that all which a run reads from outside it comes before its first node."""
    runs, order, held = [_Run()], [], []
    for node in block:
        run = runs[-1]
        reads = node.op == "return" or bool(node.bodies) or any(x in held for x in node.inputs)
        if longer := run.extended(node):
            runs[-1] = longer
        elif not reads:
            order.append(node)
            continue
        elif run.output_number(node) is None:
            order += held
            held = []
            runs.append(_Run().extended(node) or _Run())
            if not runs[-1].nodes:
                order.append(node)
                continue
        held.append(node)
    block[:] = order
    return [run for run in runs if run.columns]


class _ChainEvaluator(Evaluator):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        graph.block[:] = [node for node in graph.block if node in self._needed]
        self.runs, self.results = _runs(graph.block), dict[Node, Any]()
        self.workspaces: dict[int, jax.Array] = {}

    def _launch(self, i: int, values: Values) -> None:
        run, later = self.runs[i], [x for run in self.runs[i + 1 : i + 2] for x in run.matrices()]
        args = jax.tree.map(values.__getitem__, run.args)
        rows = args[0][0].size // args[0][0].shape[-1]
        blank = self.workspaces[rows] if rows in self.workspaces else polling.blank((rows, max(run.columns for run in self.runs)))
        following = [x.value for x in later if x.op == "input"][:3]
        after = run.nodes[-1].block[run.nodes[-1].block.index(run.nodes[-1]) + 1 :]
        reader = next((x for x in after if any(isinstance(y, Call) for y in x.params.values())), None)
        if following and reader:
            following += [x.value for x in reader.inputs if x.op == "input" and len(x.shape) == 4]
        following += KNOBS
        self.workspaces[rows], *outputs = apply(run.op, blank, following, *args)
        self.results |= {node: outputs[a:b] for node, a, b in zip(run.nodes, run.firsts, run.firsts[1:], strict=False)}

    def value(self, node: Node, values: Values) -> Any:
        for i, run in enumerate(self.runs):
            if node is run.nodes[0]:
                self._launch(i, values)
        return self.results[node] if node in self.results else super().value(node, values)


def chained[T](function: Callable[[], T]) -> T:
    """`function()`, with each run of thin layers in one launch, where their weights are small enough."""
    target = routing.current_request().target
    if target is None or not target.is_hopper or __import__("os").environ.get("NOCHAIN"):
        return function()
    jaxpr, types = jax.make_jaxpr(function, return_shape=True)()
    graph = Graph(jaxpr)
    return jax.tree.structure(types).unflatten(_ChainEvaluator(graph).run(graph.block, {}))
