"""Splits functions of a score and its position into a part for each score, and operands that XLA makes.

A part that depends on only the query, only the key or only their difference is computed once for each, with
any primitive. What is left for a kernel is elementwise arithmetic, and indexing by both query and key.

Arithmetic on captured floats is not hoisted if it depends on a position. Its derivative may be NaN where the
score is masked, and only there is it known that no gradient must pass.
"""

import contextlib
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.attention import mods, score_grid
from pallas_kernels.formulas import expressions
from pallas_kernels.formulas.expressions import Expr
from pallas_kernels.primitives import scalar_ops
from xtrain_jax.dispatch import routing
from xtrain_jax.dispatch.op import Axes, ShardingRule
from xtrain_jax.dispatch.sharding import indices_along, on_shards, spec_of
from xtrain_jax.ops.embedding.api import embed

MAX_RECOMPUTED = 8  # So many primitives cost a kernel less than loading their result.
# What a value may depend on, besides the axes of the grid, which count from its end.
QUERY, KEY, SCORE, DIAGONAL = -2, -1, "score", "diagonal"
_POSITIONS = {QUERY, KEY, DIAGONAL}
_SIGNS = {"add": (1, 1), "neg": (-1,), "convert_element_type": (1,)}
_SIGNS |= dict.fromkeys(("sub", "eq", "ne", "lt", "le", "gt", "ge"), (1, -1))
_FOLDS = {name: getattr(operator, name) for name in ("sub", "abs", "eq", "lt", "le", "gt", "ge")}


def repeatable(x: Expr, *args: Any) -> Any:
    """`expressions.bind`, but floats are indexed by `embed`, since XLA's gradient would add with atomics."""
    is_lookup = x.name in ("dynamic_slice", "gather") and expressions.inputs_of(*x.inputs[1:])
    if not (is_lookup and x.is_float):
        return expressions.bind(x, *args)
    table, fill = args[0], {"fill_value": -1} if x.name == "gather" else {}
    where = expressions.expr(x.op, (), x, **{**x.params, **fill})
    ids = expressions.bind(where, jnp.arange(table.size).reshape(table.shape), *args[1:])
    # The interpreter would take hours over a row for each score.
    is_interpreted = routing.current_request().setting == "interpret"
    with routing.implementation("xla") if is_interpreted else contextlib.nullcontext():
        values = embed(table.reshape(-1, 1), ids)[..., 0]
    return jnp.where(ids < 0, x.params.get("fill_value") or 0, values)


def broadcasting_axes(avals: Sequence[Any], names: Axes) -> list[Axes]:
    """For a `ShardingRule`: arrays whose first axes have `names`, but for those of size 1."""
    return [
        tuple(names[i] if i < len(names) and size > 1 else None for i, size in enumerate(x.shape))
        for x in avals
        if x is not None
    ]


def _simplify_indexing(outputs: Sequence[Expr], captured: Sequence[jax.Array], rank: int) -> list[Expr]:
    """Rewrites slices so that `Hoister` finds those that are on the grid already. Its inputs are as there."""
    zero = expressions.constant(0, np.int32)

    def is_index(x: Expr) -> bool:
        return x.op == "input" and 1 <= x.params["index"] <= rank

    def sliced(x: Expr, table: Expr, *starts: Expr) -> Expr:
        """From a sharded `table[head, anything]` each device first takes its own heads, to gather none."""
        spec = spec_of(captured[table.params["index"] - 1 - rank])
        own = {i for i, start in enumerate(starts) if spec[i] and is_index(start)}
        if own and not all(is_index(y) or y.op == "constant" for y in starts):
            sizes = tuple(x.shape[i] if i in own else size for i, size in enumerate(table.shape))
            first = table, *(y if i in own else zero for i, y in enumerate(starts))
            table = expressions.expr(x.op, first, jax.ShapeDtypeStruct(sizes, x.dtype), slice_sizes=sizes)
            starts = tuple(zero if i in own else y for i, y in enumerate(starts))
        return expressions.expr(x.op, (table, *starts), x, **x.params)

    def rewrite(x: Expr, *inputs: Expr) -> Expr:
        # Indexing first wraps a negative index round, which the grid's never are.
        is_wrap = x.name == "select_n" and inputs[0].name == "lt" and inputs[0].inputs == (inputs[1], zero)
        if is_wrap and is_index(inputs[1]):
            return inputs[1]
        if x.name == "dynamic_slice" and inputs[0].op == "input":
            return sliced(x, *inputs)
        return expressions.expr(x.op, inputs, x, **x.params)

    return expressions.evaluate(outputs, {}, rewrite)


class _Facts(NamedTuple):
    depends: frozenset[Any] = frozenset()
    slope: Any = (0, 0)  # of an integer that is affine in the query and the key, else None
    cost: float = 0  # the primitives that a kernel would run for it
    is_learnt: bool = False  # whether it may have a gradient in a captured array
    is_lookup: bool = True  # whether that gradient passes through no arithmetic at a position


def _infer(x: Expr, inputs: Sequence[_Facts]) -> _Facts:
    depends, slope = frozenset().union(*(y.depends for y in inputs)), None
    is_affine = x.name in _SIGNS and all(y.dtype in (np.int32, np.int64) for y in x.inputs)
    if is_affine and all(y.slope is not None for y in inputs):
        query, key = np.dot(_SIGNS[x.name], [y.slope for y in inputs])
        depends = depends - {QUERY, KEY} | {DIAGONAL} if query == -key != 0 else depends
        slope = query, key
    slope = slope if depends & {QUERY, KEY} else (0, 0)
    is_positional = bool(depends & _POSITIONS)
    cost = 1 + sum(y.cost for y in inputs) if not x.shape and scalar_ops.can_emit(x) else math.inf
    is_learnt = (
        (x.is_float or x.dtype is None) and x.name != "stop_gradient" and any(y.is_learnt for y in inputs)
    )
    is_lookup = not (is_learnt and is_positional) or (x.name in mods.VIEWS and inputs[0].is_lookup)
    return _Facts(depends, slope, cost if is_positional else 0, is_learnt, is_lookup)


class Hoister:
    """For expressions whose inputs are the score, an index for each axis of the grid, and `captured` arrays.

    The grid is `[*batch, heads, queries, keys]`, for `q` of `[*batch, queries, heads, dim]`.
    """

    def __init__(
        self, outputs: Sequence[Expr], captured: Sequence[jax.Array], q: jax.Array, keys: int
    ) -> None:
        self.rank, self.q = q.ndim, q
        self.grid = (*q.shape[:-3], q.shape[-2], q.shape[-3], keys)
        self.facts: dict[Expr, _Facts] = {}
        self.arrays: dict[Expr, jax.Array] = {}  # values on the grid that need no computing
        self.axis_of: dict[Expr, int] = {}  # of the grid's own indices
        self.captured = captured
        for x in expressions.in_order(outputs):
            self.facts[x] = self._input(x) if x.op == "input" else self._computed(x)

    def _input(self, x: Expr) -> _Facts:
        axis = x.params["index"] - 1 - self.rank
        if axis >= 0:
            self.arrays[x] = lax.expand_dims(self.captured[axis], range(self.rank))
            return _Facts(is_learnt=x.is_float)
        if axis < -self.rank:
            return _Facts(frozenset({SCORE}), None)
        indices = jnp.arange(self.grid[axis], dtype=jnp.int32)
        if axis < QUERY:  # Split as `q` is, so that each device has the numbers of its own heads.
            indices = indices_along(self.q, -2 if axis == -3 else axis)
        self.arrays[x] = lax.expand_dims(indices, [i for i in range(-self.rank, 0) if i != axis])
        self.axis_of[x] = axis
        return _Facts(frozenset({axis}), (axis == QUERY, axis == KEY))

    def _computed(self, x: Expr) -> _Facts:
        facts = _infer(x, [self.facts[y] for y in x.inputs])
        if x.name == "dynamic_slice" and (array := self._rearranged(x)) is not None:
            self.arrays[x] = array
            return facts._replace(is_lookup=True)
        return facts

    def _rearranged(self, x: Expr) -> jax.Array | None:
        """A slice such as `bias[head, query, key]` is on the grid already, but for the order of its axes."""
        table, *indices = x.inputs
        # Each index that varies must be one of the grid's own, whose axes are negative, and no two the same.
        axes = {i: self.axis_of.get(y, 0) for i, y in enumerate(indices) if self.facts[y].depends}
        if self.facts[table].depends or len({*axes.values()} - {0}) < max(len(axes), 1):
            return None
        sizes = [self.grid[axis] if (axis := axes.get(i)) else size for i, size in enumerate(x.shape)]
        if any(x.shape[i] > 1 or sizes[i] > table.shape[i] for i in axes):
            return None
        array, origin = self.on_grid(table), (0,) * self.rank
        if tuple(sizes) != table.shape:
            starts = (jnp.int32(0 if i in axes else self.on_grid(y)[origin]) for i, y in enumerate(indices))
            array = lax.dynamic_slice(
                array, (*jnp.int32(origin), *starts), (*array.shape[: self.rank], *sizes)
            )
        for i, axis in axes.items():
            array = jnp.swapaxes(array, self.rank + i, self.rank + axis)
        return array

    def on_grid(self, x: Expr) -> jax.Array:
        """`x` as an operand."""
        if x in self.arrays:
            return self.arrays[x]
        used = expressions.in_order([x], self.arrays.__contains__)
        known = {y: self.arrays[y] for y in used if y in self.arrays}
        if DIAGONAL in self.facts[x].depends:  # One query and key stand for each difference.
            ahead = score_grid.positions(sum(self.grid[QUERY:]) - 1, KEY, self.rank) - (self.grid[QUERY] - 1)
            chosen = {QUERY: jnp.maximum(-ahead, 0), KEY: jnp.maximum(ahead, 0)}
            known |= {y: chosen[axis] for y, axis in self.axis_of.items() if axis in chosen}

        def compute(*arrays: jax.Array) -> tuple[jax.Array]:
            return (score_grid.on_grid(x, dict(zip(known, arrays, strict=True)), self.rank, repeatable),)

        def rule() -> ShardingRule:
            """The batch and the heads may be split."""
            inputs = broadcasting_axes([*known.values()], tuple(range(self.rank - 2)))
            return ShardingRule(inputs, [tuple(range(self.rank - 2))])

        return on_shards(compute, rule, tuple(known.values()))[0]

    def is_operand(self, x: Expr) -> bool:
        depends, _, cost, _, is_lookup = self.facts[x]
        if SCORE in depends or self.axis_of.get(x) in (QUERY, KEY):
            return False
        if x in self.arrays:
            return True
        if not depends & _POSITIONS:  # A constant is better left for the compiler to see.
            return any(
                y.shape or not (y.op == "constant" or scalar_ops.can_emit(y))
                for y in expressions.in_order([x])
            )
        return len(depends & _POSITIONS) == 1 and is_lookup and cost > MAX_RECOMPUTED


def _is_reflexive(mask: Expr, query: Expr, key: Expr) -> bool:
    """Whether `mask` is plainly true where the key is the query, so that no query or key is unused."""
    true = expressions.constant(True, bool)

    def fold(x: Expr, *inputs: Expr) -> Expr:
        if len(inputs) == 2 and inputs[0] is inputs[1] and not inputs[0].is_float and x.name in _FOLDS:
            inputs = (expressions.constant(0, inputs[0].dtype),) * 2
        if x.name in _FOLDS and all(y.op == "constant" for y in inputs):
            return expressions.constant(_FOLDS[x.name](*(y.value for y in inputs)), x.dtype)
        if x.name in ("and", "or") and (all if x.name == "and" else any)(y is true for y in inputs):
            return true
        return expressions.expr(x.op, inputs, x, **x.params)

    return expressions.evaluate([mask], {key: query}, fold)[0] is true


def hoist(
    named: dict[str, Expr], captured: Sequence[jax.Array], q: jax.Array, keys: int, **options: Any
) -> tuple[mods.Mods, list[jax.Array]]:
    """The `Mods` with the `named` functions, and its operands. A `Hoister` describes their inputs."""
    outputs = _simplify_indexing([*named.values()], captured, q.ndim)
    named, hoister = dict(zip(named, outputs, strict=True)), Hoister(outputs, captured, q, keys)
    positions = {
        x: mods.QUERY if axis == QUERY else mods.KEY for x, axis in hoister.axis_of.items() if axis >= QUERY
    }
    inputs = {x: expressions.placeholder(index, x) for x, index in positions.items()}
    is_static = "mask" in named and positions.keys() >= {*expressions.inputs_of(named["mask"])}
    static_mask = expressions.substitute([named["mask"]], inputs)[0] if is_static else None

    query, key = (expressions.placeholder(q.ndim + 1 + axis, jnp.int32(0)) for axis in (QUERY, KEY))
    options["is_reflexive"] = "mask" in named and _is_reflexive(named["mask"], query, key)

    hoisted = [x for x in expressions.in_order(outputs, hoister.is_operand) if hoister.is_operand(x)]
    operands = {x: expressions.placeholder(i, x) for i, x in enumerate(hoisted, mods.FIRST_OPERAND)}
    functions = dict(zip(named, expressions.substitute(outputs, inputs | operands), strict=True))
    is_diagonal = tuple(DIAGONAL in hoister.facts[x].depends for x in hoisted)
    options |= dict(
        functions, operands=tuple(operands.values()), is_diagonal=is_diagonal, static_mask=static_mask
    )
    return mods.Mods(**options), [*map(hoister.on_grid, hoisted)]
