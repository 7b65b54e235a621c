"""Where a row's slots lie in a KV cache, with or without pages, and how a kernel reads and writes them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.primitives import masked
from pallas_kernels.primitives.indexing import divide
from pallas_kernels.primitives.layouts import Layout, Ref

FP8 = jnp.float8_e4m3fn  # of a cache, with no scale


def filled_and_next(lengths: jax.Array, capacity: int, *, ring: bool) -> tuple[jax.Array, jax.Array]:
    """How many slots hold a token after `lengths` of them, and the slot that the next one takes."""
    if not ring:
        return (clipped := jnp.clip(lengths, 0, capacity - 1)), clipped
    return jnp.clip(lengths, 0, capacity), lax.rem(jnp.maximum(lengths, 0), jnp.int32(capacity))


def saturated(x: jax.Array, dtype: Any) -> jax.Array:
    """`x` in `dtype`, whose largest number stands for any beyond it."""
    if x.dtype == dtype:
        return x
    largest = float(jnp.finfo(dtype).max)
    return jnp.clip(x.astype(jnp.float32), -largest, largest).astype(dtype)


class CacheRow(NamedTuple):
    """One key head of one row, which has `length` slots filled, and whose token takes the one at `place`.

    Its methods take the `page` of the slots, so that a kernel can load that early.
    """

    caches_gmem: Sequence[Ref]
    pages_gmem: Ref | None
    head: tuple[jax.Array, jax.Array]
    length: jax.Array
    place: jax.Array

    @property
    def dtype(self) -> jnp.dtype:
        return self.caches_gmem[0].dtype

    def page(self, slot: Any) -> jax.Array | None:
        if self.pages_gmem is None:
            return None
        column = lax.div(slot, jnp.int32(self.caches_gmem[0].shape[2]))
        return self.pages_gmem[self.head[0], jnp.minimum(column, self.pages_gmem.shape[1] - 1)]

    def _holding(self, cache: Ref, page: jax.Array | None, block: Any, size: int) -> tuple[Ref, Any]:
        """The matrix that has a `block` of `size` slots, and the block's number in that."""
        if page is None:
            return cache.at[self.head], block
        page = jnp.clip(page, 0, cache.shape[1] - 1)
        return cache.at[self.head[1], page], divide(block, cache.shape[2] // size)[1]

    def load(
        self, page: jax.Array | None, block: Any, shape: tuple[int, int], layouts: Sequence[Layout], rows: Any
    ) -> list[jax.Array]:
        """A block of keys and one of values, of which only the first `rows` are read, if that is given.

        Pages are the first to leave the L2 cache, which then keeps the page table and the next weights.
        """
        places = (self._holding(cache, page, block, shape[0]) for cache in self.caches_gmem)
        return [
            masked.load(ref, (i, 0), shape, layout, rows=rows, evict_first=page is not None)
            for (ref, i), layout in zip(places, layouts, strict=True)
        ]

    def store(self, page: jax.Array | None, token: Sequence[jax.Array], layout: Layout) -> None:
        """Puts the first row of a block of keys, and of one of values, at `place` if that has a page."""

        @pl.when(page is None or (page >= 0) & (page < self.caches_gmem[0].shape[1]))
        def _() -> None:
            for cache, new in zip(self.caches_gmem, token, strict=True):
                ref, place = self._holding(cache, page, self.place, 1)
                masked.store(ref.at[pl.ds(place, 1)], (0, 0), new, layout)
