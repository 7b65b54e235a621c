"""The pages on the device, and the programs that move tokens into and out of them."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.attention.decode_cache import FP8
from xtrain_jax.generation import cache
from xtrain_jax.generation.cache import STATE, Cache, CacheKind
from xtrain_jax.generation.pages import PageList, PagePool, PageTable
from xtrain_jax.models.config import ModelConfig
from xtrain_jax.models.recurrent import RecurrentMixer
from xtrain_jax.ops.attention.decode import put_slots, take_slots

COPIED_PAGES = 32  # at a time, so that one program serves any number

type ByKind = Mapping[CacheKind, Any]
# For each layer, keys and values as `[1, tokens, kv_heads, dim]`, or a recurrent state for each sequence.
type Contents = list[Any]


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), keep_unused=True)
def _empty(config: ModelConfig, window: int | None, fp8: bool, sizes: Any, like: jax.Array) -> Cache:
    def of_layer(mixer: Any, kind: CacheKind) -> Any:
        if isinstance(mixer, RecurrentMixer):
            return mixer.empty_state(dict(sizes)[kind], like.dtype)
        shape = config.kv_heads, dict(sizes)[kind], kind.page, config.head_dim
        return (x := jnp.zeros(shape, FP8 if fp8 else like.dtype)), x

    return list(map(functools.cache(of_layer), config.layer_mixers, cache.kinds(config, window)))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _grown(axis: int, pages: int, layer: Any) -> Any:
    def padded(x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(0, pages - size if i == axis else 0) for i, size in enumerate(x.shape)])

    return jax.tree.map(padded, layer)


def _take(kind: CacheKind, places: jax.Array, pool: jax.Array) -> jax.Array:
    return pool.at[places].get(mode="clip") if kind == STATE else take_slots(pool, places)[None, :, :, 0]


def _put(kind: CacheKind, places: jax.Array, pool: jax.Array, new: jax.Array) -> jax.Array:
    pool = pool.astype(new.dtype)  # The layers may compute in a wider type than the embedding's.
    if kind == STATE:
        return pool.at[places].set(new, mode="drop", wrap_negative_indices=False)
    return put_slots(pool, places, new[0])


def _by_layer(function: Any, kinds: Sequence[CacheKind], places: ByKind, *layers: Any) -> list[Any]:
    each = zip(kinds, *layers, strict=True)
    return [jax.tree.map(functools.partial(function, kind, places[kind]), *rest) for kind, *rest in each]


_read = jax.jit(functools.partial(_by_layer, _take), static_argnums=0)
_written = jax.jit(functools.partial(_by_layer, _put), static_argnums=0, donate_argnums=2)


def _bytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


class PagedCache:
    """A pool of pages for each kind of layer, in which a sequence has up to `tokens`.

    The arrays are made at first use, and updated in place. If it is for one sequence alone, it is not
    `is_shared`: its pages are then in order, and a step saves the latency of reading a page table.
    """

    def __init__(
        self, config: ModelConfig, like: jax.Array, window: int | None, fp8: bool, is_shared: bool
    ) -> None:
        self._make, self._like = functools.partial(_empty, config, window, fp8), like
        self._kinds, self._arrays = cache.kinds(config, window), None
        self.pools = {kind: PagePool(kind, is_shared) for kind in sorted({*self._kinds}, reverse=True)}
        self.is_shared, self.tokens = is_shared, 0
        layers = _empty.eval_shape(config, window, fp8, tuple((kind, 1) for kind in self.pools), like)
        self.page_bytes = dict.fromkeys(self.pools, 0)
        for kind, layer in zip(self._kinds, layers, strict=True):
            # The loop holds a second copy of its rows' states.
            self.page_bytes[kind] += _bytes(layer) * (1 + (kind == STATE and is_shared))

    def bytes_for(self, pages: Mapping[CacheKind, int]) -> int:
        return sum(count * self.page_bytes[kind] for kind, count in pages.items())

    def can_rewind(self, length: int) -> bool:
        """Whether a sequence of `length` tokens also serves for any prefix of them."""
        return all(length < kind.slots for kind in self.pools)

    @property
    def arrays(self) -> Cache:
        """Keys and values are `[kv_heads, pages, slots, dim]`, and a state's first axis is its pages."""
        if self._arrays is None:
            self._arrays = self._make(tuple((x.kind, len(x)) for x in self.pools.values()), self._like)
        return self._arrays

    @arrays.setter
    def arrays(self, arrays: Cache) -> None:
        self._arrays = arrays

    def grow(self, tokens: int, pages: Mapping[CacheKind, int]) -> None:
        """It goes a layer at a time, so that only one is held twice."""
        self.tokens = tokens
        for i, kind in enumerate(self._kinds if self._arrays else ()):
            if pages[kind] > len(self.pools[kind]):
                self.arrays[i] = jax.block_until_ready(
                    _grown(int(kind != STATE), pages[kind], self.arrays[i])
                )
        for kind, pool in self.pools.items():
            pool.grow(pages[kind])

    def fork(self, table: PageTable | None) -> PageTable:
        """A sequence that begins as another, or else an empty one."""
        return {kind: table[kind].fork() if table else PageList(pool) for kind, pool in self.pools.items()}

    def tables(self, sequences: Sequence[PageTable], rows: int) -> ByKind | None:
        """The page table of a batch, with −1 where there is no page."""
        if not self.is_shared:
            return None
        tables = {kind: np.full((rows, kind.pages(self.tokens)), -1, np.int32) for kind in self.pools}
        for (row, own), kind in itertools.product(enumerate(sequences), self.pools):
            tables[kind][row, : len(own[kind].pages)] = own[kind].pages
        return tables

    def _slots(self, table: PageTable, tokens: int) -> ByKind:
        return {kind: np.int32(own.places(np.arange(min(tokens, kind.slots)))) for kind, own in table.items()}

    def read(self, table: PageTable) -> Contents:
        """A copy of a sequence, slot by slot."""
        return _read(self._kinds, self._slots(table, self.tokens), self.arrays)

    def _write(self, places: ByKind, contents: Contents) -> None:
        """Any tokens after those that have `places` are padding."""

        def padded(kind: CacheKind) -> np.ndarray:
            if kind == STATE:
                return places[kind][-1:].astype(np.int32)
            size = contents[self._kinds.index(kind)][0].shape[1]
            return np.pad(np.int32(places[kind]), (0, size - len(places[kind])), constant_values=-1)

        self._arrays = _written(self._kinds, {kind: padded(kind) for kind in places}, self.arrays, contents)

    def write(self, parts: Sequence[tuple[PageTable, np.ndarray]], contents: Contents) -> None:
        """`contents` has the tokens of these sequences at these positions, one after another."""
        self._write(
            {x: np.concatenate([own[x].places(at) for own, at in parts]) for x in self.pools}, contents
        )

    def restore(self, table: PageTable, length: int, saved: Contents) -> None:
        """Gives a sequence the first `length` tokens of what `read` gave, in any cache of this model."""
        self._write(self._slots(table, length), saved)

    def copy_shared_pages(self, sequences: Sequence[PageTable]) -> None:
        """Makes these sequences' pending copies of shared pages."""
        due = {kind: [x for table in sequences for x in table[kind].copies] for kind in self.pools}
        for first in range(0, max(map(len, due.values())), COPIED_PAGES):
            sources, targets = {}, {}
            for kind, copies in due.items():
                pairs = np.array([*copies[first:], *[(-1, -1)] * COPIED_PAGES][:COPIED_PAGES], np.int32)
                slots = pairs[..., None] * kind.page + np.arange(kind.page, dtype=np.int32)
                sources[kind], targets[kind] = slots[:, 0].ravel(), slots[:, 1].ravel()
            # In one program, XLA would copy the whole pool to read it while it is written.
            self._arrays = _written(
                self._kinds, targets, self.arrays, _read(self._kinds, sources, self.arrays)
            )
        for table, kind in itertools.product(sequences, self.pools):
            table[kind].copies.clear()
