"""How decode attention divides its work: the blocks and warps for a key head, and the rows for a block."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import target
from pallas_kernels.primitives.decode_mma import HEADS
from pallas_kernels.primitives.layouts import WARPS

MIN_PAGE = WARPS * 16  # the slots that a warpgroup loads at a step, which must lie in one page
_CLUSTER_SIZES = (8, 4, 3, 2, 1)


class DecodePlan(NamedTuple):
    """`splits` blocks of `warpgroups` share a key head, and each warp takes `slots` at a step."""

    splits: int
    warpgroups: int
    slots: int

    @property
    def block(self) -> int:
        """The slots that a warpgroup covers in a step."""
        return WARPS * self.slots

    @property
    def span(self) -> int:
        """The slots that a cluster covers in a step."""
        return self.splits * self.warpgroups * self.block

    def split(self) -> Any:
        """In a kernel: the block's number in its cluster."""
        return lax.axis_index("split") if self.splits > 1 else 0

    def warpgroup(self) -> Any:
        """In a kernel. With only one, a constant lets addresses and counters stay in uniform registers."""
        return lax.axis_index("warpgroup") if self.warpgroups > 1 else 0


def choose(clusters: int, capacity: int, dim: int, page: int | None = None) -> DecodePlan:
    """As many blocks as fill the GPU, with as few warps as cover the cache in one step."""
    num_sms = target.current().num_sms
    # With 16 slots two blocks fit an SM, which matters only if there are so many.
    slots = 32 if dim == 64 and clusters <= num_sms and not (page or 0) % (2 * MIN_PAGE) else 16
    wanted = pl.cdiv(capacity, WARPS * slots)

    def fits(splits: int) -> bool:
        """Clusters of more than two leave some SMs idle."""
        room = num_sms if splits == 2 else num_sms * 3 // 4
        return splits == 1 or (splits <= wanted and clusters * splits <= room)

    splits = next(filter(fits, _CLUSTER_SIZES)) if target.current().is_hopper else 1
    # With many blocks to an SM, small ones hide each other's start and end.
    return DecodePlan(splits, min(pl.cdiv(wanted, splits), 2 if clusters <= 2 * num_sms else 1), slots)


def cascade_rows(clusters: int, group: int) -> int:
    """The most rows whose query heads one block may take, if that still leaves a block for each SM."""
    return max(min(HEADS // group, clusters // target.current().num_sms), 1)


def cascades(pages: jax.Array, filled: jax.Array, page: int, most: int) -> jax.Array:
    """Runs of up to `most` adjacent rows whose first pages are the same, as int32 `[batch, 2]`.

    A run's first row has the number of its rows, and of the slots that they share. The others have 0 rows.
    A run is not split over blocks, so a row joins one only if it shares a quarter of its slots.
    """
    rows, columns = (lax.iota(jnp.int32, size) for size in pages.shape)
    same = jnp.where(pages == jnp.roll(pages, 1, 0), len(columns), columns[None]).min(1)
    shared = page * jnp.minimum(same, jnp.minimum(filled, jnp.roll(filled, 1)) // page)
    joins = (rows > 0) & (4 * shared > filled)
    follows = (rows - lax.cummax(jnp.where(joins, 0, rows))) % most > 0
    count, slots, goes_on = (~follows).astype(jnp.int32), filled, ~follows
    for i in range(1, most):
        goes_on &= jnp.roll(follows, -i)
        count, slots = count + goes_on, jnp.where(goes_on, jnp.minimum(slots, jnp.roll(shared, -i)), slots)
    return jnp.stack([count, slots], 1)
