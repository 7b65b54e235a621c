"""A queue in global memory, from which the clusters of a persistent kernel draw their work tiles."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels import target
from pallas_kernels.primitives import ptx
from pallas_kernels.primitives.layouts import Ref
from pallas_kernels.primitives.ptx import SCALAR, WRITE, inline

# A link is all that its reader needs to see, so relaxed accesses are enough.
_DRAW = (
    "{ .reg .pred draws; .reg .b32 tile; setp.eq.u32 draws, $2, 0;"
    "@draws atom.relaxed.gpu.global.add.u32 tile, [$0], 1; @draws add.u32 tile, tile, $3;"
    "@draws st.relaxed.gpu.global.b32 [$1], tile; }"
)
# The shuffle tells ptxas that the tile is the same throughout the warp, so that it can use uniform registers.
_WAIT = (
    "{ .reg .pred drawn; .reg .b32 tile;"
    "POLL: ld.relaxed.gpu.global.b32 tile, [$1]; setp.ne.b32 drawn, tile, 0; @!drawn bra.uni POLL;"
    "shfl.sync.idx.b32 $0, tile, 0, 31, -1; }"
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WorkQueue:
    """An atomic counter of tiles, and a linked list of those that each cluster has drawn.

    Cluster `i` starts with tile `i`. `links[tile]` is the tile that its cluster takes next, or 0 until that
    is drawn, and the last entry is the counter. Each link is written once, so any warp of any block in the
    cluster follows the list at its own pace, with no barrier and no shared memory.

    The interpreter has no atomics. Its links are set beforehand, as if cluster 0 had drawn every tile before
    any other cluster started.
    """

    links: Ref
    clusters: int = jax.tree.static()

    @staticmethod
    def create(tiles: int, clusters: int) -> "WorkQueue":
        links = jnp.zeros(tiles + 1, jnp.int32)
        if target.current().interpreted:
            links = jnp.arange(1, tiles + 2, dtype=jnp.int32).at[:clusters].set(tiles).at[0].set(clusters)
        return WorkQueue(target.ref_to(links), clusters)

    def draw(self, tile: jax.Array, is_leader: jax.Array) -> None:
        """Draws the successor of `tile`, in the first thread of the one warpgroup that `is_leader`."""
        if target.current().interpreted:
            return

        @inline(WRITE, WRITE, SCALAR)
        def add(counter: ir.Value, link: ir.Value, is_leader: ir.Value) -> None:
            rank = arith.select(is_leader, ptx.warpgroup_thread(), ptx.int32(1))
            ptx.asm(_DRAW, "l,l,r,r", ptx.pointer(counter), ptx.pointer(link), rank, ptx.int32(self.clusters))

        add(self.links.at[pl.ds(self.links.shape[0] - 1, 1)], self.links.at[pl.ds(tile, 1)], is_leader)

    def successor(self, tile: jax.Array) -> jax.Array:
        """The tile that follows `tile`, once that has been drawn."""
        if target.current().interpreted:
            return self.links[tile]

        @inline(WRITE, returns=ptx.array((), jnp.int32, SCALAR))
        def wait(link: ir.Value) -> ir.Value:
            return ptx.asm(_WAIT, "=r,l", ptx.pointer(link))[0]

        return wait(self.links.at[pl.ds(tile, 1)])
