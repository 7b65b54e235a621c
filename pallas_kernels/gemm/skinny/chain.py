"""Consecutive skinny GEMMs in one launch, bound by their weights' bytes or by the latency between them.

Each has its own range of blocks, which load their weights and only then wait for their input. So one GEMM's
loads overlap the work of those before it, as under dependent launch, which XLA's command buffers do not
honour. Results pass through a workspace that starts blank and is polled. A launch also makes a blank
workspace for the next.

A block waits only for blocks with lower numbers, which the GPU starts first. So, as in a scan with decoupled
look-back, the blocks need not all fit the GPU at once.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import target
from pallas_kernels.gemm.skinny import register
from pallas_kernels.gemm.skinny.links import BLOCKS_PER_SM, WARPGROUPS, Link, LinkContext
from pallas_kernels.primitives import barriers, polling
from pallas_kernels.primitives.layouts import Ref
from pallas_kernels.primitives.polling import Polled

LINE = 64  # the elements of a cache line, at which each part of the workspace starts
BYTES_PER_CYCLE = 3000  # a little more than memory delivers


def _parts(links: Sequence[Link]) -> list[Any]:
    """The workspace's columns for each link's own use, and then for its result unless that is the last."""
    sizes = [size for link in links[:-1] for size in (link.spare_columns, link.out_type.shape[1])]
    sizes.append(links[-1].spare_columns)
    starts = itertools.accumulate((pl.cdiv(size, LINE) * LINE for size in sizes), initial=0)
    return [pl.ds(start, size) for start, size in zip(starts, sizes, strict=False)]


def workspace_columns(links: Sequence[Link]) -> int:
    return sum(pl.cdiv(part.size, LINE) * LINE for part in _parts(links))


def _run_stage(block: jax.Array, stages: Sequence[tuple[int, Callable[[jax.Array], None]]]) -> None:
    (count, stage), *later = stages
    if not later:
        return stage(block)
    return lax.cond(block < count, lambda: stage(block), lambda: _run_stage(block - count, later))


def run(
    links: Sequence[Link], stand_ins: Sequence[Any], workspace: jax.Array
) -> tuple[Sequence[Any], jax.Array]:
    """Each link's result, and a blank workspace in place of the one that it fills.

    Args:
      stand_ins: for each link, the array that stands for its result among the operands of later ones.
    """
    parts, workspace_gmem = _parts(links), target.ref_to(workspace)
    operands, tree = jax.tree.flatten([link.operands for link in links])
    awaited = dict(zip(map(id, stand_ins), parts[1::2], strict=False))

    def body(given: Any, outputs: Any, blank_gmem: Ref, scratch: Any) -> None:
        block, warpgroup = register.axis_index("block"), register.axis_index("warpgroup")
        pairs = zip(map(id, operands), given, strict=True)
        gmem = tree.unflatten(
            Polled(workspace_gmem.at[:, awaited[x]]) if x in awaited else ref for x, ref in pairs
        )

        def stage_of(i: int, stage: Any, count: int, is_first: bool, n: jax.Array) -> None:
            spare, *result = (workspace_gmem.at[:, x] if x.size else None for x in parts[2 * i : 2 * i + 2])
            delay = int(sum(link.bytes for link in links[:i]) / BYTES_PER_CYCLE)
            if is_first and links[i].bytes and delay:  # The first wave lets earlier links' weights go first.
                pl.when(block < BLOCKS_PER_SM * target.current().num_sms)(lambda: barriers.spin(delay))
            stage(LinkContext(gmem[i], [*result, outputs[i]], spare, scratch[i], warpgroup), n)
            if i == 0 and is_first:
                polling.clear(blank_gmem, n * WARPGROUPS + warpgroup, count * WARPGROUPS)

        stages = [
            (count, functools.partial(stage_of, i, stage, count, j == 0))
            for i, link in enumerate(links)
            for j, (count, stage) in enumerate(link.stages())
        ]
        _run_stage(block, stages)

    kernel = target.launch(
        body,
        name="skinny_chain",
        auto_barriers=False,
        approx_math=True,
        detect_races=False,  # Polling is a race by design. The interpreter runs the blocks in order.
        out_type=[[link.out_type for link in links], jax.ShapeDtypeStruct(workspace.shape, workspace.dtype)],
        scratch_types=[[link.scratch_type() for link in links]],
        grid=(sum(count for link in links for count, _ in link.stages()),),
        grid_names=("block",),
        num_threads=WARPGROUPS,
        thread_name="warpgroup",
    )
    return kernel([None if id(x) in awaited else x for x in operands])
