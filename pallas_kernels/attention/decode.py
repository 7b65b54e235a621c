"""Attention of one new token a row over a KV cache, to which it adds that token's key and value in place.

It is bound by the cache's bytes, or for a short cache by the latency of one load. A cluster takes one row's
key head and splits its slots among all its warps, which load them straight into registers and each run an
online softmax. The warps' results are merged in shared memory, and the blocks' through DSMEM (cluster
split-K), always in the same order.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.primitives import barriers, decode_mma, layouts, masked, mma_sync
from pallas_kernels.primitives.decode_mma import HEADS, OUTPUTS, ROWS, SCORES
from pallas_kernels.primitives.dsmem import DsmemBuffer
from pallas_kernels.primitives.indexing import broadcast_along, iota
from pallas_kernels.primitives.layouts import WARPS, Layout, Ref

MAX_HEAD_DIM = 256
MAX_GRID_ROWS = 65535  # and key heads: CUDA's limit on a grid's outer axes
_MERGED = layouts.row_layout(16, 2)  # of `[HEADS, dim]`
_EMPTY_MAX = -1e30  # The maximum of no scores. It is finite, so that differences of maxima are too.
_CLUSTER_SIZES = (8, 4, 3, 2, 1)


class DecodePlan(NamedTuple):
    """`splits` blocks of `warpgroups` share a key head, and each warp takes `slots` at a step."""

    splits: int
    warpgroups: int
    slots: int

    @property
    def span(self) -> int:
        """The slots that a cluster covers in a step."""
        return self.splits * self.warpgroups * WARPS * self.slots


class _PartialAttention(NamedTuple):
    """Attention over some slots: its output and its base-2 log-sum-exp, or their refs."""

    output: Any
    lse: Any


def _broadcast(column: jax.Array, width: int, layout: Layout) -> jax.Array:
    return broadcast_along(plgpu.layout_cast(column, layout.reduce(1)), (len(column), width), 0, layout)


def _merge(parts: Sequence[_PartialAttention]) -> _PartialAttention:
    row_max = functools.reduce(jnp.maximum, (part.lse for part in parts))
    weights = [jnp.exp2(part.lse - row_max) for part in parts]
    total = functools.reduce(operator.add, weights)
    output = functools.reduce(operator.add, (w * part.output for w, part in zip(weights, parts, strict=True)))
    return _PartialAttention(output / total, row_max + jnp.log2(total))


@dataclasses.dataclass(frozen=True)
class _DecodeKernel:
    plan: DecodePlan
    dim: int  # rounded up to a multiple of 64
    scale: float  # in base 2
    window: int | None

    def _split(self) -> Any:
        return lax.axis_index("split") if self.plan.splits > 1 else 0

    def _online_softmax(
        self, q_gmem: Ref, keys_gmem: Ref, values_gmem: Ref, length: jax.Array
    ) -> _PartialAttention:
        """Each warp's result, as `[ROWS, dim]` and `[ROWS]`."""
        plan, capacity, dim = self.plan, keys_gmem.shape[0], self.dim
        shape = WARPS * plan.slots, dim
        warpgroup = self._split() * plan.warpgroups + lax.axis_index("warpgroup")
        first = 0 if self.window is None else jnp.maximum(length + 1 - self.window, 0)
        queries = masked.load(q_gmem, (lax.axis_index("heads"), 0), (HEADS, dim), decode_mma.QUERIES)

        def attend(step: Any, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            block = step * plan.splits * plan.warpgroups + warpgroup
            keys = masked.load(keys_gmem, (block, 0), shape, decode_mma.keys_layout(plan.slots))
            values = masked.load(values_gmem, (block, 0), shape, decode_mma.values_layout(plan.slots))
            mma_sync.hold_loads()  # The values are then in flight while the scores are computed.
            row, column = (iota((ROWS, plan.slots), axis, SCORES) for axis in (0, 1))
            slot = block * shape[0] + (row >> 3) * plan.slots + column
            visible = slot < length if self.window is None else (slot < length) & (slot >= first)
            scores = jnp.where(visible, decode_mma.scores(queries, keys) * self.scale, -jnp.inf)
            row_max = jnp.maximum(scores.max(1), carry[0] if carry else _EMPTY_MAX)
            weights = jnp.exp2(scores - _broadcast(row_max, plan.slots, SCORES))
            total = weights.sum(1)
            output = decode_mma.weighted_values(weights.astype(values.dtype), values, visible)
            if not carry:
                return row_max, total, output
            rescale = jnp.exp2(carry[0] - row_max)
            return row_max, total + rescale * carry[1], output + _broadcast(rescale, dim, OUTPUTS) * carry[2]

        if capacity <= plan.span:  # The loads then need not wait for `length` to arrive.
            row_max, total, output = attend(0, ())
        else:
            zeros = plgpu.layout_cast(jnp.zeros(ROWS, jnp.float32), SCORES.reduce(1))
            start = lax.div(jnp.int32(first), jnp.int32(plan.span))
            left = length - warpgroup * shape[0]
            stop = lax.div(left + plan.span - 1, jnp.int32(plan.span))
            empty = zeros + _EMPTY_MAX, zeros, _broadcast(zeros, dim, OUTPUTS)
            row_max, total, output = lax.fori_loop(start, stop, attend, empty)
        total = jnp.maximum(total, 1)  # The largest score alone gives 1, so this changes only an empty sum.
        return _PartialAttention(output * _broadcast(1 / total, dim, OUTPUTS), row_max + jnp.log2(total))

    def _warp_parts(self, smem: _PartialAttention) -> list[_PartialAttention]:
        def part(rows: Any) -> _PartialAttention:
            output = plgpu.load(smem.output.at[rows, : self.dim], layout=_MERGED, optimized=False)
            lse = plgpu.load(smem.lse.at[rows], layout=_MERGED.reduce(1), optimized=False)
            return _PartialAttention(output, _broadcast(lse, self.dim, _MERGED))

        return [part(pl.ds(i * HEADS, HEADS)) for i in range(self.plan.warpgroups * WARPS)]

    def body(
        self, caches: Sequence[Ref], q_gmem: Ref, new: Sequence[Ref], lengths_gmem: Ref, *refs: Any
    ) -> None:
        out_gmem, warps_smem, written, dsmem = refs
        head, heads = (lax.axis_index("row"), lax.axis_index("kv_head")), lax.axis_index("heads")
        caches, shape = [cache.at[head] for cache in caches], (HEADS, self.dim)
        if dsmem:
            dsmem.init()
        length = jnp.clip(lengths_gmem[head[0]], 0, caches[0].shape[0] - 1)
        q = masked.load(q_gmem.at[head], (heads, 0), shape, _MERGED)
        k, v = (masked.load(ref.at[head], (0, 0), shape, _MERGED, broadcast=True) for ref in new)
        part = self._online_softmax(q_gmem.at[head], caches[0], caches[1], length)
        rows = pl.ds(lax.axis_index("warpgroup") * ROWS, ROWS)
        warps_smem.output[rows, : self.dim] = part.output
        warps_smem.lse[rows] = part.lse
        barriers.sync_threads(written)  # The first warpgroup reads what every warp wrote.
        if dsmem:
            dsmem.wait_for_init()

        def send() -> None:
            for i, value in enumerate(_merge(self._warp_parts(warps_smem))):
                dsmem.send(value, _MERGED, slot=2 * (self._split() - 1) + i, axis="split")

        def finish() -> None:
            score = (q.astype(jnp.float32) * k.astype(jnp.float32)).sum(1) * self.scale
            own = _PartialAttention(v.astype(jnp.float32), _broadcast(score, self.dim, _MERGED))
            merged = _merge([own, *self._warp_parts(warps_smem)])
            if dsmem:
                others = itertools.batched(dsmem.receive(_MERGED), 2)
                merged = _merge([merged, *map(_PartialAttention._make, others)])
            masked.store(out_gmem.at[head], (heads, 0), merged.output.astype(q.dtype), _MERGED)

            @pl.when(heads == 0)
            def _() -> None:
                for cache, token in zip(caches, (k, v), strict=True):
                    masked.store(cache.at[pl.ds(length, 1)], (0, 0), token, _MERGED)

        @pl.when(lax.axis_index("warpgroup") == 0)
        def _() -> None:
            return lax.cond(self._split() > 0, send, finish) if dsmem else finish()

    def scratch_types(self) -> list[Any]:
        rows, others = self.plan.warpgroups * ROWS, self.plan.splits - 1
        # Four spare columns spread the warps' stores over the banks.
        outputs_smem = plgpu.SMEM((rows, self.dim + 4), jnp.float32)
        return [
            _PartialAttention(outputs_smem, plgpu.SMEM((rows,), jnp.float32)),
            barriers.emulation_scratch(arrivals=self.plan.warpgroups),
            DsmemBuffer.scratch_type(2 * others, (HEADS, self.dim)),
        ]


def choose(clusters: int, capacity: int, dim: int) -> DecodePlan:
    """As many blocks as fill the GPU, with as few warps as cover the cache in one step."""
    num_sms = target.current().num_sms
    # With 16 slots two blocks fit an SM, which matters only if there are so many.
    slots = 32 if dim == 64 and clusters <= num_sms else 16
    wanted = pl.cdiv(capacity, WARPS * slots)

    def fits(splits: int) -> bool:
        """Clusters of more than two leave some SMs idle."""
        room = num_sms if splits == 2 else num_sms * 3 // 4
        return splits == 1 or (splits <= wanted and clusters * splits <= room)

    splits = next(filter(fits, _CLUSTER_SIZES))
    return DecodePlan(splits, min(pl.cdiv(wanted, splits), 2), slots)


def decode_attention(
    q: jax.Array,
    new: tuple[jax.Array, jax.Array],
    caches: tuple[jax.Array, jax.Array],
    lengths: jax.Array,
    *,
    scale: float,
    window: int | None,
) -> tuple[jax.Array, ...]:
    """The output, the keys and the values.

    Args:
      q: `[batch, kv_heads, group, dim]`, of a 16-bit type, with `dim` up to `MAX_HEAD_DIM`.
      new: the token's key and value, each `[batch, kv_heads, 1, dim]`.
      caches: the keys and the values, each `[batch, kv_heads, capacity, dim]`.
      lengths: int32, the slots that each row has filled.
    """
    batch, kv_heads, group, dim = q.shape
    grid, dim = (batch, kv_heads, pl.cdiv(group, HEADS)), pl.cdiv(dim, 64) * 64
    plan = choose(math.prod(grid), caches[0].shape[2], dim)
    kernel = _DecodeKernel(plan, dim, scale / math.log(2), window)
    refs = [target.ref_to(cache) for cache in caches]
    output = target.launch(
        functools.partial(kernel.body, refs),
        name="decode_attention",
        auto_barriers=False,
        approx_math=True,
        out_type=jax.ShapeDtypeStruct(q.shape, q.dtype),
        scratch_types=kernel.scratch_types(),
        grid=grid,
        grid_names=("row", "kv_head", "heads"),
        num_threads=plan.warpgroups,
        thread_name="warpgroup",
        **({"cluster": (plan.splits,), "cluster_names": ("split",)} if plan.splits > 1 else {}),
    )(q, new, lengths)
    return output, *map(target.value_of, refs)
