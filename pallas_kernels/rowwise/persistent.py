"""A walk in which one program stays on each multiprocessor, and blocks of rows stream through it.

This suits the gradients of weights. The weights are loaded into registers once, and their gradients are
summed there in a fixed order. That leaves no registers for rows in flight, or even for the row in hand. So
rows are copied ahead into a ring in shared memory, which the body reads as often as it likes. Each thread
copies the very elements that it will read, so the ring needs no barriers.

Where the ring has no room for a second block, the next is prefetched into the L2 cache. Where there is no
ring at all, the body rereads from the L1 cache.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels import target
from pallas_kernels.primitives import masked, ptx
from pallas_kernels.primitives import registers as primitives_registers
from pallas_kernels.primitives.indexing import divide
from pallas_kernels.primitives.layouts import WARPGROUP_SIZE, Ref
from pallas_kernels.primitives.ptx import inline
from pallas_kernels.rowwise.tiler import WARPGROUPS, RowTile, RowTiler

type Readers = Mapping[str, Callable[[], jax.Array]]

_STAGES = 2  # With a third, programs drift further apart and memory is slower.


def _stages(walk: RowTiler, rows: Mapping[str, jax.Array], warpgroups: int) -> int:
    """How many blocks the ring holds, or 0 for no ring. Its copies move at least four bytes."""
    # What a program may have of shared memory, less a little for the sums across a row.
    kibibytes = {(8, 0): 163, (9, 0): 227, (10, 0): 227}.get(target.current().capability, 99) - 7
    sizes = [x.dtype.itemsize for x in rows.values()]
    stages = min(_STAGES, kibibytes * 1024 // (warpgroups * math.prod(walk.shape) * sum(sizes)))
    return stages if walk.vector * min(sizes) >= 4 else 0


def _own_vectors(slot_smem: ir.Value, length: int) -> Iterator[ir.Value]:
    """The addresses of this thread's vectors in a slot. A warp's are adjacent, so banks do not conflict."""
    kind, i32 = ir.MemRefType(slot_smem.type), ir.IntegerType.get_signless(32)
    thread = llvm.urem(mgpu.thread_idx(), mgpu.c(WARPGROUP_SIZE, i32))
    unit = ir.VectorType.get((length,), kind.element_type)
    first = mgpu.utils.getelementptr(mgpu.utils.memref_ptr(slot_smem), [thread], unit)
    for offset in range(0, math.prod(kind.shape) // length, WARPGROUP_SIZE):
        yield mgpu.utils.getelementptr(first, [offset], unit)


def _request(walk: RowTiler, x_gmem: Ref, index: masked.Index, slot_smem: Ref | None = None) -> None:
    """Starts a block on its way to a slot of the ring, with zeros beyond the edge, or to the L2 cache."""
    if target.current().interpreted:
        if slot_smem is not None:
            slot_smem[...] = masked.load(x_gmem, index, walk.shape, walk.layout)
        return
    slots = [] if slot_smem is None else [slot_smem]

    @inline(arg_types=(ptx.read_only(), [ptx.SCALAR] * 2, [plgpu.RefType()] * len(slots)))
    def start(_: Any, memref: ir.Value, index: Any, slots: list[ir.Value]) -> None:
        sources = masked.vectors(x_gmem, memref, index, walk.shape, walk.layout)
        if not slots:
            for source in sources:
                ptx.statement("@$1 prefetch.global.L2 [$0];", "l,b", *source)
            return
        size, i32 = walk.vector * x_gmem.dtype.itemsize, ir.IntegerType.get_signless(32)
        copy = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$0], [$1], {size}, $2;"
        for own, (source, inside) in zip(_own_vectors(slots[0], walk.vector), sources, strict=True):
            taken = arith.select(inside, mgpu.c(size, i32), mgpu.c(0, i32))
            ptx.statement(copy, "r,l,r", llvm.ptrtoint(i32, own), source, taken)

    start(x_gmem, list(index), slots)


def _statement(text: str) -> None:
    if not target.current().interpreted:
        inline()(lambda _: ptx.statement(text))()


def _widen(words: ir.Value) -> ir.Value:
    """Pairs of bfloat16 as float32, in two instructions a pair where the compiler's cast takes three."""
    (count,) = ir.VectorType(words.type).shape
    low, high = arith.shli(words, mgpu.c(16, words.type)), arith.andi(words, mgpu.c(-(2**16), words.type))
    return primitives_registers.alternate(
        *(vector.bitcast(ir.VectorType.get((count,), ir.F32Type.get()), x) for x in (low, high))
    )


def _read(walk: RowTiler, slot_smem: Ref) -> jax.Array:
    """The block in a slot. The loads are volatile, or the compiler would merge rereads and spill."""
    if target.current().interpreted:
        return slot_smem[...].astype(walk.dtype)
    widened = slot_smem.dtype == jnp.bfloat16
    dtype = jnp.dtype(jnp.float32 if widened else slot_smem.dtype)
    kind = plgpu.ShapeDtypeStruct(walk.shape, dtype, walk.layout)

    @inline(arg_types=(ptx.read_only(),), return_type=kind)
    def read(_: Any, slot: ir.Value) -> mgpu.FragmentedArray:
        stored = ir.VectorType.get((walk.vector,), ir.MemRefType(slot.type).element_type)
        words = ir.VectorType.get((mgpu.bitwidth(stored) // 32,), ir.IntegerType.get_signless(32))
        pointers = _own_vectors(slot, walk.vector)
        loaded = (llvm.load(words, p, alignment=mgpu.bytewidth(stored), volatile_=True) for p in pointers)
        registers = [_widen(w) if widened else vector.bitcast(stored, w) for w in loaded]
        return primitives_registers.fragments(registers, walk.shape, walk.layout)

    return read(slot_smem).astype(walk.dtype)


def sum_rows(arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """Each array's sum over its first axis, in one reduction so that XLA makes one launch of it."""
    zeros = [jnp.zeros((), x.dtype) for x in arrays]
    return arrays and lax.reduce(list(arrays), zeros, functools.partial(jax.tree.map, lax.add), (0,))


def load_weights(block: RowTile, weights_gmem: Sequence[Ref]) -> list[jax.Array]:
    return [block.broadcast(ref).astype(block.walk.dtype) for ref in weights_gmem]


def stream(
    walk: RowTiler,
    body: Callable[..., Sequence[jax.Array]],
    rows: Mapping[str, jax.Array],
    weights: Sequence[jax.Array],
    per_row: Mapping[str, jax.Array],
    outputs: Any,
    *,
    sums: int,
    name: str,
) -> tuple[Any, Sequence[jax.Array]]:
    """Calls `body(block, readers, weights, per_row, output_refs)` on each block.

    Args:
      body: gets a function that reads the block for each of `rows`, and the other inputs as blocks. It
        returns `sums` blocks.
      rows, weights, per_row: arrays of `[rows, width]`, `[width]` and `[rows, 1]`.
      outputs: a pytree of their types.

    Returns:
      The outputs, and what `body` returned, summed over all rows to `[width]`.
    """
    cores = max(1, target.current().num_sms // max(1, walk.segments))
    stack = max(1, min(WARPGROUPS // walk.team, pl.cdiv(walk.row_blocks, cores)))  # teams to a program
    programs = min(cores, pl.cdiv(walk.row_blocks, stack))
    teams, warpgroups, tile_rows = programs * stack, stack * walk.team, WARPGROUP_SIZE // walk.threads
    turns = pl.cdiv(walk.row_blocks, max(1, teams))
    stages = _stages(walk, rows, warpgroups)

    def program(inputs: Any, results: Any, sum_scratch: Any, rings_smem: Mapping[str, Ref]) -> None:
        (rows_gmem, weights_gmem, per_row_gmem), (outputs_gmem, partials_gmem) = inputs, results
        warpgroup = lax.axis_index("warpgroup")
        number, segment = divide(lax.axis_index("program"), walk.segments)
        level, seat = divide(warpgroup, walk.team)
        team, column = level * programs + number, segment * walk.team + seat

        def block_at(turn: Any) -> RowTile:
            return RowTile(walk, jnp.int32(turn) * teams + team, column, 0, sum_scratch)

        def slot(key: str, turn: Any) -> Ref:
            return rings_smem[key].at[divide(jnp.int32(turn), stages)[1], warpgroup]

        def request(turn: Any) -> None:
            for key, x_gmem in rows_gmem.items():
                _request(walk, x_gmem, (block_at(turn).row, column), slot(key, turn))
            _statement("cp.async.commit_group;")

        def read(turn: jax.Array, key: str) -> jax.Array:
            return _read(walk, slot(key, turn)) if stages else block_at(turn).load(rows_gmem[key])

        for turn in range(stages - 1):
            request(turn)
        held = load_weights(block_at(0), weights_gmem)

        def step(turn: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
            block, readers = block_at(turn), {key: functools.partial(read, turn, key) for key in rows}
            if stages:
                request(turn + stages - 1)  # into the slot that the last turn finished with
            if stages < 2:
                for x_gmem in rows_gmem.values():
                    _request(walk, x_gmem, (block.row + teams, column))
            _statement(f"cp.async.wait_group {max(stages - 1, 0)};")  # for this turn's block
            terms = body(block, readers, held, jax.tree.map(block.broadcast, per_row_gmem), outputs_gmem)
            for row in range(0, walk.shape[0], tile_rows):
                totals = [t + term[row : row + tile_rows] for t, term in zip(totals, terms, strict=True)]
            return totals

        zeros = plgpu.layout_cast(jnp.zeros((tile_rows, walk.shape[1]), walk.dtype), walk.layout)
        totals = lax.fori_loop(0, turns, step, [zeros] * sums)
        _statement("cp.async.wait_all;")  # The last requests, beyond the edge, may still be writing zeros.
        for partial_gmem, total in zip(partials_gmem, totals, strict=True):
            masked.store(partial_gmem, (team, column), total, walk.layout)

    partial = jax.ShapeDtypeStruct((min(teams * tile_rows, walk.rows), walk.width), walk.dtype)
    rings = {key: plgpu.SMEM((stages, warpgroups, *walk.shape), x.dtype) for key, x in rows.items() if stages}
    inputs = rows, [weight[None] for weight in weights], per_row
    results, partials = walk.launch(
        program,
        inputs,
        (outputs, [partial] * sums),
        rings,
        programs=programs,
        warpgroups=warpgroups,
        name=name,
    )
    if tile_rows > 1 and partial.shape[0] == teams * tile_rows >= 1024:
        # XLA shares a reduction out by columns, and narrow rows have too few to fill the GPU.
        partials = lax.optimization_barrier(sum_rows([x.reshape(teams, tile_rows, -1) for x in partials]))
    return results, sum_rows(partials)
