"""Refs that a kernel chooses as it runs, among whole arrays in global memory.

Pallas cannot return a ref from a branch. Here the branches yield addresses, so the code that uses them is
emitted once however many arrays there are. The interpreter has no addresses: it takes the same branches to
the number of the choice, and each access switches on that.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, scf

from pallas_kernels import target
from pallas_kernels.primitives import ptx, registers
from pallas_kernels.primitives.indexing import fori_loop
from pallas_kernels.primitives.layouts import Ref


class Branch(NamedTuple):
    """A node of a decision tree, whose terminal nodes are the numbers of the choices."""

    threshold: int
    below: "Branch | int"
    otherwise: "Branch | int"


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

    def as_matrix(self, shape: tuple[int, ...]) -> "DynamicRef":
        """For choices that all have the size of `shape`."""
        return dataclasses.replace(self, shape=shape, pointer=self.pointer[:1])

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
    tree: Branch | int, key: jax.Array, values: Sequence[int], refs: Sequence[Sequence[Ref]], *, written: int
) -> tuple[jax.Array, jax.Array, list[DynamicRef]]:
    """The `choice` that `key` leads to in `tree`, `values[choice]`, and `refs[choice]` as flat refs.

    A choice's refs have one size, unless they are used `as_matrix`. The first `written` may be stored to.
    """
    if target.current().interpreted:
        choice = _decide(tree, key)
        value, pointers = lax.select_n(choice, *map(jnp.int32, values)), [()] * len(refs[0])
    else:
        choice, value, length, *addresses = _branch(tree, key, values, refs, written)
        pointers = [(address, length) for address in addresses]
    shape, columns = (max(own[0].size for own in refs),), zip(*refs, strict=True)
    return choice, value, [DynamicRef(c, choice, shape, p) for c, p in zip(columns, pointers, strict=True)]


def _decide(tree: Branch | int, key: jax.Array) -> jax.Array:
    if isinstance(tree, int):
        return jnp.int32(tree)
    return jnp.where(key < tree.threshold, _decide(tree.below, key), _decide(tree.otherwise, key))


def _branch(
    tree: Branch | int, key: jax.Array, values: Sequence[int], refs: Sequence[Sequence[Ref]], written: int
) -> Sequence[jax.Array]:
    """The choice, its value, the size of its first ref, and the address of each."""
    dtypes = [np.dtype(np.int32)] * 2 + [np.dtype(np.int64)] * (1 + len(refs[0]))
    ref_types = [plgpu.RefType()] * written + [ptx.read_only()] * (len(refs[0]) - written)

    @ptx.inline(
        arg_types=(ptx.SCALAR, [ref_types] * len(refs)),
        return_type=[plgpu.ShapeDtypeStruct((), dtype, ptx.SCALAR) for dtype in dtypes],
    )
    def branch(_: Any, key: mgpu.FragmentedArray, memrefs: Sequence[Sequence[ir.Value]]) -> Any:
        i64 = ir.IntegerType.get_signless(64)

        def descend(node: Branch | int) -> Sequence[ir.Value]:
            if isinstance(node, int):
                # Without a statement of its own in each branch, LLVM reads all the addresses and selects one.
                ptx.statement(f"// choice {node}")
                addresses = [llvm.ptrtoint(i64, mgpu.utils.memref_ptr(memref)) for memref in memrefs[node]]
                return [ptx.int32(node), ptx.int32(values[node]), mgpu.c(refs[node][0].size, i64), *addresses]
            below = arith.cmpi(arith.CmpIPredicate.slt, key.registers.item(), ptx.int32(node.threshold))
            if_op = scf.IfOp(below, [mgpu.utils.dtype_to_ir_type(dtype) for dtype in dtypes], has_else=True)
            for region, child in zip(if_op.regions, (node.below, node.otherwise), strict=True):
                with ir.InsertionPoint(region.blocks[0]):
                    scf.yield_(descend(child))
            return list(if_op.results)

        return [registers.scalar(value) for value in descend(tree)]

    return branch(key, [list(own) for own in refs])
