"""Refs that a kernel chooses as it runs, among whole arrays in global memory.

Pallas cannot return a ref from a branch. Here a binary search, unrolled into branches, yields addresses, so
the code that uses them is emitted once however many arrays there are. The interpreter has no addresses: it
takes the same branches to the number of the choice, and each access switches on that.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, scf

from pallas_kernels import target
from pallas_kernels.primitives import ptx
from pallas_kernels.primitives.indexing import fori_loop
from pallas_kernels.primitives.layouts import Ref
from pallas_kernels.primitives.ptx import READ, SCALAR, WRITE, inline


@dataclasses.dataclass(frozen=True)
class DynamicRef:
    """Stands for `choices[choice]` in `masked.load` and `masked.store`.

    Attributes:
      shape: a flat ref has that of the longest choice. Every choice must be aligned as this shape is.
      pointer: on a GPU, the address, and for a flat ref the length. Both are int64.
    """

    choices: Sequence[Ref]
    choice: jax.Array
    shape: tuple[int, ...]
    pointer: Sequence[jax.Array]

    @property
    def dtype(self) -> jnp.dtype:
        return self.choices[0].dtype

    def switch[T](self, access: Callable[[Ref], T]) -> T:
        """For the interpreter: `access` of the chosen ref."""
        views = [r if r.ndim == len(self.shape) else _FlatMatrix(r, self.shape) for r in self.choices]
        return lax.switch(self.choice, [lambda view=view: access(view) for view in views])


@dataclasses.dataclass(frozen=True)
class _FlatMatrix:
    """A flat ref as a matrix, for the interpreter, which cannot reshape one."""

    ref: Ref
    shape: tuple[int, ...]

    @property
    def dtype(self) -> jnp.dtype:
        return self.ref.dtype

    def _row(self, window: Sequence[Any], i: jax.Array) -> Any:
        return pl.ds((window[0].start + i) * self.shape[1] + window[1].start, window[1].size)

    def __getitem__(self, window: Sequence[Any]) -> jax.Array:
        blank = jnp.zeros([side.size for side in window], self.dtype)
        return fori_loop(0, window[0].size, lambda i, x: x.at[i].set(self.ref[self._row(window, i)]), blank)

    def __setitem__(self, window: Sequence[Any], block: jax.Array) -> None:
        fori_loop(0, window[0].size, lambda i, _: self.ref.__setitem__(self._row(window, i), block[i]), None)


def select(
    refs: Sequence[Sequence[Ref]], programs: Sequence[int], shapes: Sequence[Any] = (), *, written: int
) -> tuple[jax.Array, jax.Array, list[DynamicRef]]:
    """This program's `choice`, its number among that choice's `programs`, and `refs[choice]`.

    The choices' programs lie one after another along the axis "block". The refs are matrices of the given
    `shapes`, or else flat, and then a choice's have one size. The first `written` may be stored to.
    """
    starts, index = [0, *itertools.accumulate(programs[:-1])], lax.axis_index("block")
    if target.current().interpreted:
        choice = _search(starts, range(len(refs)), index)
        start, pointers = lax.select_n(choice, *map(jnp.int32, starts)), [()] * len(refs[0])
    else:
        choice, start, length, *addresses = _branch(starts, index, refs, written)
        pointers = [(address,) if shapes else (address, length) for address in addresses]
    shapes = shapes or [(max(own[0].size for own in refs),)] * len(pointers)
    columns = zip(zip(*refs, strict=True), shapes, pointers, strict=True)
    return choice, index - start, [DynamicRef(choices, choice, shape, p) for choices, shape, p in columns]


def _bisect(starts: Sequence[int], choices: range) -> tuple[int, range, range]:
    """A threshold, the `choices` whose programs are below it, and the others."""
    half = len(choices) // 2
    return starts[choices[half]], choices[:half], choices[half:]


def _search(starts: Sequence[int], choices: range, index: jax.Array) -> jax.Array:
    if len(choices) == 1:
        return jnp.int32(choices[0])
    threshold, *halves = _bisect(starts, choices)
    return jnp.where(index < threshold, *(_search(starts, half, index) for half in halves))


def _branch(
    starts: Sequence[int], index: jax.Array, refs: Sequence[Sequence[Ref]], written: int
) -> Sequence[jax.Array]:
    """The choice, its first program, the size of its first ref, and the address of each."""
    dtypes = [np.int32] * 2 + [np.int64] * (1 + len(refs[0]))
    ref_types = [WRITE] * written + [READ] * (len(refs[0]) - written)

    @inline(SCALAR, [ref_types] * len(refs), returns=[ptx.array((), dtype, SCALAR) for dtype in dtypes])
    def branch(index: ir.Value, memrefs: Sequence[Sequence[ir.Value]]) -> list[ir.Value]:
        def descend(choices: range) -> list[ir.Value]:
            if len(choices) == 1:
                (i,) = choices
                # Without a statement of its own in each branch, LLVM reads all the addresses and selects one.
                ptx.asm(f"// choice {i}")
                addresses = [llvm.ptrtoint(ptx.integer(64), ptx.pointer(memref)) for memref in memrefs[i]]
                return [ptx.int32(i), ptx.int32(starts[i]), ptx.int64(refs[i][0].size), *addresses]
            threshold, *halves = _bisect(starts, choices)
            below = arith.cmpi(arith.CmpIPredicate.slt, index, ptx.int32(threshold))
            if_op = scf.IfOp(below, [mgpu.utils.dtype_to_ir_type(dtype) for dtype in dtypes], has_else=True)
            for region, half in zip(if_op.regions, halves, strict=True):
                with ir.InsertionPoint(region.blocks[0]):
                    scf.yield_(descend(half))
            return list(if_op.results)

        return descend(range(len(refs)))

    return branch(index, [list(own) for own in refs])
