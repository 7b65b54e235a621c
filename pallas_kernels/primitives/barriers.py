"""How warps and blocks wait for one another, where Pallas has no word for it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import llvm

from pallas_kernels import target
from pallas_kernels.primitives import ptx
from pallas_kernels.primitives.layouts import Ref
from pallas_kernels.primitives.ptx import inline

INTEGER = plgpu.ShapeDtypeStruct((), jnp.dtype("int32"), ptx.SCALAR)
ONE_LANE = ".reg .pred one; elect.sync _|one, -1;"
# The first of each use's named barriers. Mosaic has 0 for the block, and the next for each warpgroup.
# The forward kernel has three TURNS. The backward has four EXCHANGEs, two HANDOVERs and one STAGGER.
TURNS, EXCHANGE, HANDOVER, STAGGER = 5, 5, 9, 11


def run(text: str, *args: Any) -> None:
    """Instructions on int32 scalars and on the addresses of slices of refs, as `$0` onwards."""

    @inline(arg_types=[plgpu.RefType() if hasattr(x, "transforms") else ptx.SCALAR for x in args])
    def instructions(_: Any, *args: Any) -> None:
        values = [mgpu.utils.memref_ptr(x) if isinstance(x, ir.Value) else x.registers.item() for x in args]
        constraints = ",".join("l" if isinstance(x, ir.Value) else "r" for x in args)
        ptx.statement(f"{{ {text} }}", constraints, *values)

    instructions(*args)


def draw(counter: Ref) -> jax.Array:
    """For one warp: adds 1 to a counter in global memory, and gives what it was."""
    if target.current().interpreted:
        ticket = counter[0]
        counter[0] = ticket + 1
        return ticket

    @inline(arg_types=(plgpu.RefType(),), return_type=INTEGER)
    def add(_: Any, memref: ir.Value) -> mgpu.FragmentedArray:
        text = (
            "{ .reg .pred one; .reg .b32 lane, ticket; elect.sync lane|one, -1;"
            "@one atom.relaxed.gpu.global.add.u32 ticket, [$1], 1;"
            "shfl.sync.idx.b32 $0, ticket, lane, 31, -1; }"
        )
        i32, address = ir.IntegerType.get_signless(32), mgpu.utils.memref_ptr(memref)
        ticket = llvm.inline_asm(i32, [address], text, "=r,l", has_side_effects=True)
        return mgpu.FragmentedArray.splat(ticket, (), is_signed=True)

    return add(counter)


@dataclasses.dataclass(frozen=True)
class NamedBarrier:
    """Named barriers, from number `first`, at each of which `threads` either `arrive` or `wait`.

    They cost no shared-memory traffic. The interpreter has none, and takes `stand_ins`.
    """

    first: int
    threads: int
    stand_ins: Ref | None = None

    def arrive(self, which: jax.Array | int = 0) -> None:
        if not target.current().interpreted:
            run(f"bar.arrive $0, {self.threads};", jnp.int32(self.first + which))
        elif self.stand_ins is not None:
            plgpu.barrier_arrive(self.stand_ins.at[which])

    def wait(self, which: jax.Array | int = 0) -> None:
        if not target.current().interpreted:
            run(f"bar.sync $0, {self.threads};", jnp.int32(self.first + which))
        elif self.stand_ins is not None:
            plgpu.barrier_wait(self.stand_ins.at[which])


def specialise(consumers: int, consume: Callable[[jax.Array], None], *warps: Callable[[], None]) -> None:
    """Runs `consume` on the first warpgroups, with nearly all registers, and `warps` on the last one's."""
    warpgroup = lax.axis_index("warpgroup")
    many, few = {2: (240, 24), 3: (160, 32)}[consumers]

    @pl.when(warpgroup < consumers)
    def _() -> None:
        plgpu.set_max_registers(many, action="increase")
        consume(warpgroup)
        plgpu.wait_smem_to_gmem(0)  # Shared memory must outlive the copies that read it.

    @pl.when(warpgroup == consumers)
    def _() -> None:
        plgpu.set_max_registers(few, action="decrease")

        @plgpu.warp_map
        def _(warp: jax.Array) -> None:
            for i, role in enumerate(warps):
                pl.when(warp == i)(role)


def launch(body: Callable[..., None], consumers: int, jobs: int, **options: Any) -> Any:
    """A persistent kernel for `specialise`. The interpreter has no atomics, so it gets a single block."""
    return target.launch(
        body,
        auto_barriers=False,
        approx_math=True,
        reduction_scratch_bytes=0,
        grid=(1 if target.current().interpreted else min(jobs, target.current().num_sms),),
        grid_names=("block",),
        num_threads=consumers + 1,
        thread_name="warpgroup",
        **options,
    )


def sync_threads() -> None:
    """Waits for all of a program's one warpgroup, which in the interpreter is a single thread."""
    if not target.current().interpreted:
        inline()(lambda _: ptx.statement("bar.sync 0;", "~{memory}"))()


def fence_proxy_async() -> None:
    """Orders a thread's accesses to shared memory before the copies and products of whoever it signals next.

    It is `plgpu.commit_smem` without the warpgroup's barrier.
    """
    if target.current().interpreted:
        return plgpu.commit_smem()
    return inline()(lambda _: ptx.statement("fence.proxy.async.shared::cta;"))()
