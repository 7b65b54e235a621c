"""The functions that program attention, and how a kernel applies them to a block of scores.

Each is an expression of scalars, whose inputs are the score, the query, the key and one value of each
operand. An operand is `[batch, heads, queries, keys, *value]`, with size 1 along what it does not depend on.
One that depends on `key − query` alone is a diagonal, `[batch, heads, 1, queries + keys − 1, *value]`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.formulas import expressions
from pallas_kernels.formulas.expressions import Expr, evaluate
from pallas_kernels.primitives import scalarize
from pallas_kernels.primitives.block_map import Index, block_map
from pallas_kernels.primitives.layouts import WGMMA, Layout, Ref

SCORE, QUERY, KEY, FIRST_OPERAND = range(4)  # the inputs
VIEWS = ("dynamic_slice", "gather", "squeeze", "reshape")  # the primitives that pick part of an array


@dataclasses.dataclass(frozen=True)
class Mods:
    """`score` gives a new score, `mask` whether it is visible, and `keep` whether it survives `dropout`.

    `operands` are the inputs that stand for those. `static_mask` is `mask` as a function of the query and the
    key alone, if it is one, so that its blocks are known at trace time. `is_reflexive` promises that each
    query sees the key of its own number.
    """

    score: Expr | None = None
    mask: Expr | None = None
    keep: Expr | None = None
    dropout: float = 0.0
    operands: tuple[Expr, ...] = ()
    is_diagonal: tuple[bool, ...] = ()
    static_mask: Expr | None = None
    is_reflexive: bool = False

    @property
    def is_linear(self) -> bool:
        """Whether the scores and dP are what the GEMMs give, which can then subtract a row's statistics."""
        return self.score is None and self.keep is None

    def reads(self, operand: Expr) -> list[Expr]:
        """The values through which `score` depends on a float operand: itself, or the parts that it picks."""
        views, found = {operand}, []
        for x in expressions.in_order([self.score] if self.score and operand.is_float else []):
            if x.name in VIEWS and x.inputs[0] in views and x.inputs[0].shape:
                views.add(x)
            else:
                found += [y for y in x.inputs if y in views]
        return [*dict.fromkeys(found + [self.score] * (self.score in views))]

    def pullback(self, wrt: Expr | None, inputs: Sequence[Any], cotangent: Any) -> Any:
        """The gradient of `score` in one of its values, by default the score."""
        score = self.score
        assert score is not None
        known = {x: inputs[x.params["index"]] for x in expressions.inputs_of(score)}
        wrt = wrt or expressions.placeholder(SCORE, inputs[SCORE])
        (value,) = evaluate([wrt], inputs)
        return jax.vjp(lambda x: evaluate([score], known | {wrt: x})[0], value)[1](cotangent)[0]

    def _traced_pullback(self, wrt: Expr | None) -> Expr:
        score, position = jax.ShapeDtypeStruct((), jnp.float32), jax.ShapeDtypeStruct((), jnp.int32)
        inputs = score, position, position, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.operands)
        pullback = functools.partial(self.pullback, wrt)
        return expressions.trace(pullback, inputs, score, keeps_rules=False)[0][0]

    @functools.cached_property
    def is_additive(self) -> bool:
        """Whether `score` only adds to a score, and so passes its gradient on unchanged."""
        cotangent = expressions.placeholder(FIRST_OPERAND + len(self.operands), jnp.float32(0))
        return self.score is None or self._traced_pullback(None) is cotangent

    @functools.cached_property
    def unsupported(self) -> str | None:
        """The first primitive in these functions or their derivatives that a kernel cannot run."""
        for x in filter(None, (self.score, self.mask, self.keep)):
            if name := scalarize.unsupported(x):
                return name
        reads = [x for operand in self.operands for x in self.reads(operand)]
        for x in reads:
            if any(y.params["index"] == SCORE for y in expressions.inputs_of(x)):
                return "dynamic_slice of floats at an index that depends on the score"
        derivatives = map(self._traced_pullback, [None, *reads] if self.score else [])
        return next(filter(None, map(scalarize.unsupported, derivatives)), None)


def for_kernel(operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Pallas has no refs of booleans."""
    return [x.astype(jnp.int8) if x.dtype == jnp.bool else x for x in operands]


def first_of(value: Any, size: int, step: int, extent: int) -> Index:
    """The first of `extent` positions within a block of `step`, of which the last may overhang `size`."""
    return Index(value, size + -size % step - extent + 1)


def queries_down(row: Any, column: Any, batch: Any, head: Any, query: Any, key: Any) -> tuple[Any, ...]:
    return batch, head, query + row, key + column


def keys_down(row: Any, column: Any, batch: Any, head: Any, query: Any, key: Any) -> tuple[Any, ...]:
    return batch, head, query + column, key + row


class BlockMods(NamedTuple):
    """In a kernel: `mods` on one block. `place(row, column, *indices)` gives a batch, head, query and key."""

    mods: Mods
    operands_gmem: Sequence[Ref]
    queries: int
    keys: int
    place: Callable[..., Sequence[Any]]
    indices: Sequence[Index]
    layout: Layout = WGMMA

    def _read(self, operand: Expr, is_diagonal: bool, array: jax.Array, place: Sequence[Any]) -> jax.Array:
        batch, head, query, key = place
        place = (batch, head, 0, key - query + (self.queries - 1)) if is_diagonal else place
        start = [jnp.int32(i if size > 1 else 0) for i, size in zip(place, array.shape, strict=False)]
        start += [jnp.int32(0)] * len(operand.shape)
        value = lax.dynamic_slice(array, start, (1, 1, 1, 1, *operand.shape), allow_negative_indices=False)
        return value.reshape(operand.shape).astype(operand.dtype)

    def _map(self, function: Callable[..., jax.Array], *blocks: jax.Array) -> jax.Array:
        """`function(inputs, *other elements)`, where the first block's element stands as the score."""

        def scalar(row: Any, column: Any, elements: Any, indices: Any, arrays: Any) -> jax.Array:
            place = self.place(row, column, *indices)
            each = zip(self.mods.operands, self.mods.is_diagonal, arrays, strict=True)
            return function((elements[0], *place[2:], *(self._read(*x, place) for x in each)), *elements[1:])

        return block_map(scalar, blocks, self.indices, self.operands_gmem, self.layout)

    def modified(self, scores: jax.Array) -> jax.Array:
        score = self.mods.score
        return scores if score is None else self._map(lambda inputs: evaluate([score], inputs)[0], scores)

    def masked(self, fill: float, scores: jax.Array, *, edges: bool = False) -> jax.Array:
        """`fill` where the mask hides a score, and with `edges` also past the last query and key."""

        def select(inputs: Sequence[Any]) -> jax.Array:
            visible = (inputs[QUERY] < self.queries) & (inputs[KEY] < self.keys) if edges else True
            visible &= True if self.mods.mask is None else evaluate([self.mods.mask], inputs)[0]
            return jnp.where(visible, inputs[SCORE], fill)

        return self._map(select, scores) if edges or self.mods.mask else scores

    def dropped(self, x: jax.Array) -> jax.Array:
        """`x` with zeros where dropout strikes. The rest is not yet scaled up."""
        if (keep := self.mods.keep) is None:
            return x
        return self._map(lambda inputs: jnp.where(evaluate([keep], inputs)[0], inputs[SCORE], 0), x)

    def pulled_back(
        self, scores: jax.Array, p: jax.Array, ds: jax.Array, wrt: Expr | None = None, element: int = 0
    ) -> jax.Array:
        """From `ds`, the gradient of the modified scores, that of `scores` or of an element of `wrt`.

        It is 0 where the probability `p` is, whatever NaN the derivative has there.
        """

        def gradient(inputs: Sequence[Any], p: jax.Array, ds: jax.Array) -> jax.Array:
            value = self.mods.pullback(wrt, inputs, ds).reshape(-1)[element]
            return jnp.where(p == 0, 0, value.astype(ds.dtype))

        return ds if wrt is None and self.mods.is_additive else self._map(gradient, scores, p, ds)
