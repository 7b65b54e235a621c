"""Adds float32 registers across the blocks of a cluster, in the blocks' order. It has no interpreted form.

Each block writes its share into the shared memory of the one that wants the sum, where a barrier counts the
bytes. `plgpu.async_store_smem` does the same, but first fences all of memory for each array that it sends.
"""

import functools
import itertools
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
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels import blocks, ptx
from pallas_kernels.blocks import THREADS, Layout, Ref

_SCALAR = plgpu.Layout.WG_SPLAT(())
_WAIT = """{ .reg .pred done;
again: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], 0; @!done bra again; }"""


def _address(memref: ir.Value) -> ir.Value:
    return llvm.ptrtoint(ir.IntegerType.get_signless(32), mgpu.utils.memref_ptr(memref))


class Inboxes(NamedTuple):
    """For each sum that ends in this block, every block's share and the barrier for their arrival."""

    shares: Any
    barriers: Any

    @staticmethod
    def scratch_type(count: int, splits: int, size: int) -> "Inboxes":
        return Inboxes(plgpu.SMEM((count, splits, size), jnp.float32), plgpu.SMEM((count, 4), jnp.int32))

    def open(self) -> None:
        """Every warpgroup of the cluster calls this once, early, and `await_open` before any sum."""
        count, splits, size = self.shares.shape

        @blocks.inline(arg_types=(plgpu.RefType(),))
        def initialise(_: Any, memref: ir.Value) -> None:
            thread = mgpu.utils.thread_idx()
            barrier = arith.addi(_address(memref), arith.muli(thread, mgpu.c(16, thread.type)))
            ptx.statement(
                "@$1 mbarrier.init.shared::cta.b64 [$0], 1;"
                f"@$1 mbarrier.arrive.expect_tx.relaxed.cta.shared::cta.b64 _, [$0], {4 * splits * size};"
                "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned;",
                "r,b,~{memory}",
                barrier,
                arith.cmpi(arith.CmpIPredicate.ult, thread, mgpu.c(count, thread.type)),
            )

        initialise(self.barriers)

    def await_open(self) -> None:
        blocks.inline()(lambda _: ptx.statement("barrier.cluster.wait.aligned;", "~{memory}"))()

    def add_up(
        self, values: Sequence[jax.Array], layout: Layout, team: jax.Array, split: jax.Array, then: Callable
    ) -> None:
        """Calls `then(*sums)` in one block. Teams take turns at which, so that none receives everything."""
        splits = jnp.int32(self.shares.shape[1])
        inbox, home = lax.div(team, splits), lax.rem(team, splits)
        shares, barrier = self.shares.at[inbox], self.barriers.at[inbox]
        _send(list(values), layout, shares.at[split], barrier, home)

        @pl.when(split == home)
        def _() -> None:
            blocks.inline(arg_types=(plgpu.RefType(),))(
                lambda _, memref: ptx.statement(_WAIT, "r,~{memory}", _address(memref))
            )(barrier)
            then(*_received(values, layout, shares))


def _run(size: int) -> int:
    """How many of a thread's floats lie together in a share."""
    return int(np.gcd(size // THREADS, 4))


def _own_offset(run: int) -> ir.Value:
    thread = mgpu.utils.thread_idx()
    return arith.muli(arith.remui(thread, mgpu.c(THREADS, thread.type)), mgpu.c(4 * run, thread.type))


def _send(values: list[jax.Array], layout: Layout, share: Ref, barrier: Ref, home: jax.Array) -> None:
    run = _run(share.shape[0])

    @blocks.inline(arg_types=([layout] * len(values), plgpu.RefType(), plgpu.RefType(), _SCALAR))
    def send(_: Any, values: Any, share: ir.Value, barrier: ir.Value, home: mgpu.FragmentedArray) -> None:
        block = home.registers.item()
        there, counter = (
            llvm.inline_asm(block.type, [at, block], "mapa.shared::cluster.u32 $0, $1, $2;", "=r,r,r")
            for at in (arith.addi(_address(share), _own_offset(run)), _address(barrier))
        )
        lanes = range(values[0].layout.vector_length)
        floats = [vector.extract(r, [], [i]) for value in values for r in value.registers.flat for i in lanes]
        sources = ", ".join(f"${i + 2}" for i in range(run))
        kind, sources = (f".v{run}.f32", f"{{{sources}}}") if run > 1 else (".f32", sources)
        for i, piece in enumerate(itertools.batched(floats, run)):
            ptx.statement(
                f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes{kind} "
                f"[$0 + {4 * run * THREADS * i}], {sources}, [$1];",
                "r,r" + ",f" * run,
                *(there, counter, *piece),
            )

    send([plgpu.layout_cast(value, layout) for value in values], share, barrier, home)


def _received(like: Sequence[jax.Array], layout: Layout, shares: Ref) -> list[jax.Array]:
    (splits, size), run, tiled = shares.shape, _run(shares.shape[1]), layout.to_mgpu()

    @blocks.inline(
        arg_types=(plgpu.RefType(),),
        return_type=[plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout) for x in like],
    )
    def receive(_: Any, memref: ir.Value) -> list[mgpu.FragmentedArray]:
        f32, floats = ir.F32Type.get(), []
        own = mgpu.utils.getelementptr(
            mgpu.utils.memref_ptr(memref), [_own_offset(run)], ir.IntegerType.get_signless(8)
        )
        for at in range(0, size, run * THREADS):
            addresses = (mgpu.utils.getelementptr(own, [at + i * size], f32) for i in range(splits))
            total = functools.reduce(
                arith.addf, [llvm.load(ir.VectorType.get((run,), f32), a) for a in addresses]
            )
            floats += [vector.extract(total, [], [i]) for i in range(run)]
        kind = ir.VectorType.get((tiled.vector_length,), f32)
        registers = [
            vector.from_elements(kind, part) for part in itertools.batched(floats, tiled.vector_length)
        ]
        arrays = np.array(registers, object).reshape(len(like), *tiled.registers_shape(like[0].shape))
        return [mgpu.FragmentedArray(_registers=each, _layout=tiled, _is_signed=None) for each in arrays]

    return receive(shares)
