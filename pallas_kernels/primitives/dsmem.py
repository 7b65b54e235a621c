"""A buffer in distributed shared memory (DSMEM), through which the blocks of a cluster reduce their results.

`plgpu.async_store_smem` makes the sender arrive on the receiver's barrier, behind a fence that waits for all
of its earlier stores. Here the receiver counts the bytes that it expects, so the sender need not wait. The
interpreter counts no bytes and needs no initialisation, so there each send is an `async_store_smem`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import llvm

from pallas_kernels import target
from pallas_kernels.primitives import masked, ptx
from pallas_kernels.primitives.layouts import Layout, Ref
from pallas_kernels.primitives.ptx import SCALAR, WRITE, Block, inline

_CLUSTER_ARRIVE = "barrier.cluster.arrive.relaxed.aligned;"
_WAIT = "{ .reg .pred done; WAIT: mbarrier.try_wait.parity.shared.b64 done, [$0], 0; @!done bra WAIT; }"


def skip_init() -> None:
    """Replaces `DsmemBuffer.init` in a warp that never uses the buffer: `wait_for_init` counts all warps."""
    ptx.execute(_CLUSTER_ARRIVE)


class DsmemBuffer(NamedTuple):
    """Each block's float32 `[slots, rows, columns]`, and the mbarrier that completes when all are filled.

    It is used once. Every thread of the cluster calls `init` and, later, `wait_for_init`. A block may then
    `send` and exit, while the block that it sent to calls `receive`.
    """

    smem: Ref
    barrier: Ref

    @staticmethod
    def scratch_type(slots: int, shape: tuple[int, int]) -> "DsmemBuffer | None":
        """None if there are no slots, as in a kernel without cluster split-K."""
        if not slots:
            return None
        interpreted = target.current().interpreted
        barrier = plgpu.Barrier(num_arrivals=slots) if interpreted else plgpu.SMEM((2,), jnp.int32)
        return DsmemBuffer(plgpu.SMEM((slots, *shape), jnp.float32), barrier)

    def init(self) -> None:
        """Makes this block's mbarrier expect the whole buffer, and arrives on the cluster's barrier."""
        if target.current().interpreted:
            return

        @inline(WRITE)
        def expect(barrier: ir.Value) -> None:
            text = (
                "{ .reg .pred first; setp.eq.u32 first, $1, 0; @first mbarrier.init.shared.b64 [$0], 1; "
                f"@first mbarrier.arrive.expect_tx.shared.b64 _, [$0], {4 * self.smem.size}; }} "
                f"fence.mbarrier_init.release.cluster; {_CLUSTER_ARRIVE}"
            )
            ptx.asm(text, "r,r,~{memory}", ptx.shared_address(barrier), mgpu.thread_idx())

        expect(self.barrier)

    def wait_for_init(self) -> None:
        """Waits on the cluster's barrier, since a store must not reach an mbarrier that is not yet set up."""
        ptx.execute("barrier.cluster.wait.aligned;", "~{memory}")

    def send(self, value: jax.Array, layout: Layout, *, slot: jax.Array | int, axis: str) -> None:
        """Fills a slot of block 0 of the one-dimensional cluster `axis`. Vectors hold 1, 2 or 4 elements."""
        slot_smem, zero = self.smem.at[slot], jnp.int32(0)
        if target.current().interpreted:
            return plgpu.async_store_smem(value, slot_smem, self.barrier, cluster_idx=zero, cluster_dim=axis)
        count = layout.to_mgpu().vector_length
        kind, sources = (f".v{count}.f32", ptx.listed(3, count)) if count > 1 else (".f32", "$3")
        text = (
            "{ .reg .b32 to, on; mapa.shared::cluster.u32 to, $0, $2; mapa.shared::cluster.u32 on, $1, $2; "
            f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes{kind} [to], {sources}, [on]; }}"
        )

        @inline(WRITE, WRITE, layout, SCALAR)
        def write(memref: ir.Value, barrier: ir.Value, value: Block, zero: ir.Value) -> None:
            places = masked.vectors(slot_smem, memref, (zero, zero), value.shape, layout)
            for (pointer, _), register in zip(places, value.registers.flat, strict=True):
                addresses = llvm.ptrtoint(ptx.integer(32), pointer), ptx.shared_address(barrier)
                ptx.asm(text, "r,r,r" + ",f" * count, *addresses, zero, *ptx.elements(register))

        return write(slot_smem, self.barrier, plgpu.layout_cast(value, layout), zero)

    def receive(self, layout: Layout) -> list[jax.Array]:
        """Waits until all the slots are filled, and loads them."""

        @inline(WRITE)
        def wait(barrier: ir.Value) -> None:
            ptx.asm(_WAIT, "r,~{memory}", ptx.shared_address(barrier))

        (plgpu.barrier_wait if target.current().interpreted else wait)(self.barrier)
        slots = range(self.smem.shape[0])
        return [plgpu.load(self.smem.at[i], layout=layout, optimized=False) for i in slots]
