"""The decoding loop, which stays on the device until enough rows have ended."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Integer, UInt32

from pallas_kernels.formulas.dtypes import accumulation_dtype
from xtrain_jax.generation import cache
from xtrain_jax.generation.cache import STATE, Cache, PageTables
from xtrain_jax.generation.paged_cache import PagedCache
from xtrain_jax.generation.requests import SampleRequest
from xtrain_jax.generation.sampler import Penalties, Sampler
from xtrain_jax.generation.sizes import MAX_STEPS
from xtrain_jax.models.config import ModelConfig
from xtrain_jax.models.params import Params
from xtrain_jax.models.recurrent import RecurrentMixer
from xtrain_jax.ops import compiling, repeatable

# On a GPU a loop's condition is a round trip to the host, so it is tested only once in so many steps.
STRIDES = {"gpu": 16}
NO_TOKEN, NOT_FINITE = -1, -2


def stride() -> int:
    return STRIDES.get(jax.default_backend(), 1)


class DecodeState(NamedTuple):
    """Each row's cache holds `lengths` tokens. Its next one is in `tokens`, and it may draw `left` more."""

    cache: Cache
    counts: Integer[Array, "batch drawable"] | None
    lengths: Integer[Array, " batch"]
    tokens: Integer[Array, " batch"]
    left: Integer[Array, " batch"]
    step: Integer[Array, ""]
    drawn: Integer[Array, "batch steps"]
    log_probs: Float[Array, "batch steps"] | None


def _for_rows(mixer: Any, pools: Any, pages: PageTables | None, lengths: jax.Array, dtype: Any) -> Any:
    """A layer's cache as `cache.decode` takes it."""
    if not isinstance(mixer, RecurrentMixer):
        return pools if pages else tuple(lax.collapse(x, 1, 3)[None] for x in pools)

    def state(pool: jax.Array, empty: jax.Array) -> jax.Array:
        own = pool.at[pages[STATE][:, 0]].get(mode="clip") if pages else pool
        return jnp.where(lax.broadcast_in_dim(lengths > 0, own.shape, (0,)), own, empty)

    return jax.tree.map(state, pools, mixer.empty_state(len(lengths), dtype))


def _for_pools(mixer: Any, pools: Any, pages: PageTables | None, rows: Any) -> Any:
    def stored(pool: jax.Array, own: jax.Array) -> jax.Array:
        if pages and isinstance(mixer, RecurrentMixer):
            return pool.at[pages[STATE][:, 0]].set(own, mode="drop", wrap_negative_indices=False)
        return own.reshape(pool.shape)

    return jax.tree.map(stored, pools, rows)


@functools.partial(
    jax.jit,
    static_argnums=(0, 1, 2),
    donate_argnames=("pools", "counts"),
    compiler_options=repeatable.COMPILER_OPTIONS,
)
def _advance(
    config: ModelConfig,
    window: int | None,
    has_log_probs: bool,
    params: Params,
    sampler: Sampler,
    stops: Bool[Array, " drawable"],
    pools: Cache,
    pages: PageTables | None,
    counts: Integer[Array, "batch drawable"] | None,
    seeds: UInt32[Array, "batch 2"],
    orders: Integer[Array, " 2+3*batch"],
) -> tuple[Any, ...]:
    """Draws ids that `stops` covers, for up to `steps` steps, while more than `fewest` rows are live.

    `orders` is those two numbers and then `lengths`, `tokens` and `left`, so that they take one transfer.
    Without `pages` there is one row, which has the whole of `pools`.
    """
    steps, fewest, (lengths, tokens, left) = orders[0], orders[1], orders[2:].reshape(3, -1)

    def has_room(stride: int, state: DecodeState) -> jax.Array:
        return (steps - state.step >= stride) & ((state.left >= stride).sum() > fewest)

    def draw(_: Any, state: DecodeState) -> DecodeState:
        record = functools.partial(lax.dynamic_update_index_in_dim, index=state.step, axis=1)
        lengths, tables = state.lengths, pages
        if pages:  # A finished row then reads and writes nothing. One that reads its prompt takes one step.
            runs = (state.left > 0) | (state.step == 0)
            lengths, tables = lengths * runs, {k: jnp.where(runs[:, None], x, -1) for k, x in pages.items()}
        whole, kept = cache.decode(config, params, state.cache, state.tokens, lengths, window, tables)
        if any(jax.typeof(whole).sharding.spec):  # The head is split over devices.
            whole = jax.sharding.reshard(whole, jax.P())
        logits, counts, log_probs = whole[:, : len(stops)], state.counts, state.log_probs
        tokens = sampler.draw(logits, seeds, state.lengths, counts)
        active, finite = state.left > 0, jnp.isfinite(logits.max(-1))
        shown = jnp.where(active, jnp.where(finite, tokens, NOT_FINITE), NO_TOKEN)
        if counts is not None:
            counts = Penalties.counted(counts, shown)
        if log_probs is not None:
            chosen = jnp.take_along_axis(whole, tokens[:, None], 1)[:, 0]
            log_probs = record(log_probs, (chosen - jax.nn.logsumexp(whole, 1)).astype(log_probs.dtype))
        left = jnp.where(active & finite & ~stops[tokens], state.left - 1, 0)
        rows = state.lengths + active, tokens, left
        return DecodeState(kept, counts, *rows, state.step + 1, record(state.drawn, shown), log_probs)

    drawn = jnp.full((len(tokens), MAX_STEPS), NO_TOKEN, jnp.int32)
    log_probs = jnp.zeros(drawn.shape, accumulation_dtype(params.embedding.dtype))
    layers = list(zip(config.layer_mixers, pools, strict=True))
    kept = [_for_rows(*layer, pages, lengths, params.embedding.dtype) for layer in layers]
    state = DecodeState(
        kept, counts, lengths, tokens, left, jnp.int32(0), drawn, log_probs if has_log_probs else None
    )
    for size in sorted({1, stride()}, reverse=True):
        state = lax.while_loop(
            functools.partial(has_room, size), functools.partial(lax.fori_loop, 0, size, draw), state
        )
    pools = [_for_pools(*layer, pages, own) for layer, own in zip(layers, state.cache, strict=True)]
    return pools, state.counts, state.drawn, state.log_probs


@functools.partial(jax.jit, static_argnums=0, donate_argnames="counts", keep_unused=True)
def _with_counts(rows: int, counts: jax.Array | None, row: jax.Array, new: jax.Array, like: Any) -> jax.Array:
    """`like` places the result as `_advance` will return it, which spares a compile."""
    counts = jnp.zeros((rows, len(new)), new.dtype) if counts is None else counts
    return lax.dynamic_update_index_in_dim(counts, new, row, 0)


_moved = jax.jit(lambda counts, sources: counts[sources])


@dataclasses.dataclass
class Decoder:
    """Runs the loop on a batch of requests, and keeps each row's seed and counts on the device."""

    config: ModelConfig
    window: int | None
    has_log_probs: bool
    params: Params
    sampler: Sampler
    stops: Bool[Array, " drawable"]
    cache: PagedCache
    compiles_in_parallel: bool
    _seated: Sequence[SampleRequest] = ()
    _seeds: Any = ()
    _counts: jax.Array | None = None

    def _seat(self, batch: Sequence[SampleRequest], rows: int) -> None:
        if batch == self._seated and len(self._seeds) == rows:
            return
        seats, self._seated = {request: row for row, request in enumerate(self._seated)}, batch
        spare = rows - len(batch)
        self._seeds = jax.device_put(np.pad([request.seed for request in batch], [(0, spare), (0, 0)]))
        if self._counts is not None:
            self._counts = _moved(self._counts, np.int32([seats.get(x, 0) for x in batch] + [0] * spare))
        for row, request in enumerate(batch) if self.sampler.penalties else ():
            if request not in seats:
                counts = Penalties.counts(request.prompt, request.tokens, len(self.stops))
                self._counts = _with_counts(rows, self._counts, np.int32(row), counts, self.params.embedding)

    def _launch(self, pages: Any, orders: np.ndarray) -> tuple[Any, Any]:
        model = self.config, self.window, self.has_log_probs, self.params, self.sampler, self.stops
        args = *model, self.cache.arrays, pages, self._counts, self._seeds, orders
        if self.compiles_in_parallel:
            with compiling.without_collection():
                lowered = _advance.lower(*args)
            with compiling.kernels_in_parallel(lowered):
                lowered.compile()  # The call then finds it compiled.
            self.compiles_in_parallel = False
        self.cache.arrays, self._counts, drawn, log_probs = _advance(*args)
        return drawn, log_probs

    def advance(
        self, batch: Sequence[SampleRequest], rows: int, steps: int, fewest: int
    ) -> dict[SampleRequest, tuple[list[int], list[float]]]:
        """The tokens that each row drew, and their log-probabilities, until only `fewest` rows were live.

        While any row has ids that are not yet cached, it takes one step, in which such a row reads one.
        """
        self._seat(batch, rows)
        table = np.zeros((3, rows), np.int32)
        reading = [request for request in batch if request.cached < request.length]
        for row, request in enumerate(batch):
            table[:, row] = request.cached, request.next_id, request.left * (request.cached == request.length)
        limits = (1, -1) if reading else (steps, fewest)
        pages = self.cache.tables([request.pages for request in batch], rows)
        results = self._launch(pages, np.concatenate([limits, table.ravel()], dtype=np.int32))
        for request in reading:
            request.cached += 1
        if len(reading) == len(batch):  # The host then need not wait for the device.
            return {}

        drawn, log_probs = jax.device_get(results)
        if (drawn == NOT_FINITE).any():
            raise FloatingPointError(
                "The model's logits are not finite. Check its weights, and use bfloat16 rather than float16."
            )
        counts = (drawn != NO_TOKEN).sum(1)
        return {
            request: (
                drawn[row, :count].tolist(),
                [] if log_probs is None else log_probs[row, :count].tolist(),
            )
            for row, request in enumerate(batch)
            if (count := counts[row])
        }
