"""Sends registers to another block of the cluster, in one trip. The interpreter cannot do this.

`plgpu.async_store_smem` has the sender arrive on the receiver's barrier, behind a fence that waits for all
of its earlier stores. Here the receiver counts the bytes that it expects, so the sender need not wait.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from pallas_kernels.primitives import masked, ptx
from pallas_kernels.primitives.layouts import Layout, Ref


class DsmemBuffer(NamedTuple):
    """Each block's float32 `[slots, rows, columns]`, and the barrier that tells when all of it has come.

    Every thread of the cluster calls `open` and, later, `meet`. Senders may then `send`, and end.
    """

    smem: Ref
    barrier: Ref

    @staticmethod
    def scratch_type(slots: int, shape: tuple[int, int]) -> "DsmemBuffer":
        return DsmemBuffer(plgpu.SMEM((slots, *shape), jnp.float32), plgpu.SMEM((2,), jnp.int32))

    def open(self) -> None:
        @ptx.inline(arg_types=(plgpu.RefType(),))
        def expect(_: Any, barrier: ir.Value) -> None:
            ptx.statement(
                "{ .reg .pred first; setp.eq.u32 first, $1, 0; @first mbarrier.init.shared.b64 [$0], 1; "
                f"@first mbarrier.arrive.expect_tx.shared.b64 _, [$0], {4 * self.smem.size}; }} "
                "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned;",
                "r,r,~{memory}",
                ptx.shared_address(barrier),
                mgpu.utils.thread_idx(),
            )

        expect(self.barrier)

    def meet(self) -> None:
        """Waits until every block's inbox is open."""
        ptx.inline()(lambda _: ptx.statement("barrier.cluster.wait.aligned;", "~{memory}"))()

    def send(
        self, value: jax.Array, layout: Layout, *, slot: jax.Array | int, block: jax.Array | int
    ) -> None:
        """Fills a slot in the inbox of the cluster's block number `block`. Vectors hold 1, 2 or 4."""
        there = self.smem.at[slot]

        @ptx.inline(arg_types=(plgpu.RefType(), plgpu.RefType(), layout, *[ptx.SCALAR] * 2))
        def write(_: Any, memref: ir.Value, barrier: ir.Value, *arrays: mgpu.FragmentedArray) -> None:
            value, rank, zero = arrays
            places = masked.vectors(there, memref, (zero, zero), value.shape, layout)
            count = layout.to_mgpu().vector_length
            sources = ", ".join(f"${i + 3}" for i in range(count))
            for (pointer, _), register in zip(places, value.registers.flat, strict=True):
                ptx.statement(
                    "{ .reg .b32 to, on; mapa.shared::cluster.u32 to, $0, $2; "
                    "mapa.shared::cluster.u32 on, $1, $2; "
                    "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"
                    + (f".v{count}.f32 [to], {{{sources}}}" if count > 1 else f".f32 [to], {sources}")
                    + ", [on]; }",
                    "r,r,r" + ",f" * count,
                    llvm.ptrtoint(ir.IntegerType.get_signless(32), pointer),
                    ptx.shared_address(barrier),
                    rank.registers.item(),
                    *(vector.extract(register, [], [i]) for i in range(count)),
                )

        write(there, self.barrier, plgpu.layout_cast(value, layout), jnp.int32(block), jnp.int32(0))

    def receive(self, layout: Layout) -> list[jax.Array]:
        """Waits for all the slots, and gives them."""

        @ptx.inline(arg_types=(plgpu.RefType(),))
        def wait(_: Any, barrier: ir.Value) -> None:
            ptx.statement(
                "{ .reg .pred done; WAIT: mbarrier.try_wait.parity.shared.b64 done, [$0], 0; "
                "@!done bra WAIT; }",
                "r,~{memory}",
                ptx.shared_address(barrier),
            )

        wait(self.barrier)
        return [
            plgpu.load(self.smem.at[i], layout=layout, optimized=False) for i in range(self.smem.shape[0])
        ]
