"""The gradients of `q`, `k`, `g` and `beta`, for all chunks at once, from what the two scans stored.

Queries and keys read the state, with cotangents `dout` and `−dV`, and `β k` writes to it. Each of the three
has a term through the chunk's state or its gradient, and a term through the other tokens of the chunk. The
gradient of a token's summed log decay is `x · dx` for its two reads, less the same for its write.

A thread block is one warpgroup with one chunk of one key head, and sums over the heads that share it. It is
bound by memory. It takes 64 of a key's features at a time, so that two blocks fit an SM and one loads while
the other computes.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.attention import tiles
from pallas_kernels.delta import chunks
from pallas_kernels.delta.chunks import CHUNK, SQUARE, by_column, by_row, columns, read_float32, rows
from pallas_kernels.delta.decay_gradient import TokenSums, log_decay_gradient
from pallas_kernels.primitives import smem_tiles
from pallas_kernels.primitives.barriers import compute_now
from pallas_kernels.primitives.indexing import fori_loop
from pallas_kernels.primitives.layouts import SWIZZLE_COLUMNS, WGMMA_M, Ref
from pallas_kernels.primitives.wgmma import Tile, multiply_unrolled, wait_unrolled

BLOCKS_PER_SM = 2
MIN_DIVISOR = 2**-4  # With a smaller `beta`, `dv` may be subnormal in float16.
_FRACTION, _ONE = 0x007FFFFF, 0x3F800000  # in the bits of a float32


class ChunkOperands(NamedTuple):
    q: Ref
    k: Ref
    dout: Ref
    dv: Ref
    u: Ref
    states: Ref
    dstates: Ref


class _HeadSums(NamedTuple):
    """Over the heads so far: the subtiles of a gradient, with the norms held fixed, and `x · dx`."""

    subtiles: list[jax.Array]
    dots: jax.Array


class _HeadFactors(NamedTuple):
    """Of one head's terms through the state; then the write's power of two, by row and by column."""

    q_state: jax.Array
    k_state: jax.Array
    to_end: jax.Array
    power: jax.Array
    column_power: jax.Array


class _Dots(NamedTuple):
    """`x · dx` of the two reads, of the write and of its term through the state; and terms of `⟨S, dS⟩`."""

    q: jax.Array
    k: jax.Array
    write: jax.Array
    end: jax.Array
    state: jax.Array


_multiply = functools.partial(multiply_unrolled, hoist=False)  # Its dozens of GEMMs share a few buffers.


def _significand_and_power(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Two factors of `x`: one in [1, 2), and a power of two with its sign, or 0."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    significand, power = (
        lax.bitcast_convert_type(y, x.dtype) for y in (bits & _FRACTION | _ONE, bits & ~_FRACTION)
    )
    return significand, power


def _add_dots(dots: jax.Array, x: jax.Array, subtile_smem: Ref) -> jax.Array:
    """Adds the dot product of each row."""
    return compute_now(dots + (x * read_float32(subtile_smem)).sum(1))


def _diagonal(square: jax.Array) -> jax.Array:
    return compute_now(jnp.where(jnp.equal(*chunks.indices()), square, 0).sum(1))


def _add(total: jax.Array, x: jax.Array) -> jax.Array:
    return compute_now((smem_tiles.to_float32(total) + x).astype(total.dtype))


@dataclasses.dataclass(frozen=True)
class _ChunkGradients:
    scale: float
    coords: tiles.Coords  # of the queries and keys
    chunk: jax.Array
    gmem: ChunkOperands
    vectors: Ref
    sums: Ref  # the rows of `TokenSums`
    smem: ChunkOperands
    scores_smem: Ref
    values_loaded: Ref
    subtile_loaded: Ref
    inputs_loaded: Ref | None

    def _values(self, smem: Ref) -> Ref:
        """The part of a buffer that a tile of values fills. It may be wider, to stage dQ or dK."""
        return smem.at[pl.ds(0, chunks.subtiles(self.gmem.u))]

    def _by_token(self, smem: Ref) -> Tile:
        return Tile(self._values(smem), True)

    def _subtile_copies(self, head: jax.Array, i: int) -> list[tuple[Ref, Ref]]:
        gmem, smem, at = self.gmem, self.smem, (self.coords[0], head, self.chunk, i)
        sources = [gmem.states.at[at], gmem.dstates.at[at]]
        sources += [tiles.window(x, self.coords, CHUNK, i) for x in (gmem.q, gmem.k)]
        return [*zip(sources, (x.at[0] for x in (smem.states, smem.dstates, smem.q, smem.k)), strict=True)]

    def _load_subtile(self, head: jax.Array, i: int) -> None:
        for source, destination in self._subtile_copies(head, i):
            plgpu.copy_gmem_to_smem(source, destination, self.subtile_loaded)
        if i + 1 < chunks.subtiles(self.gmem.k):
            for source, _ in self._subtile_copies(head, i + 1):
                plgpu.async_prefetch(source)

    def _prefetch_next(self, head: jax.Array) -> None:
        """Brings into L2 the values for the next head, or for the block that will take this one's place."""
        (batch, heads, count), key_heads = self.vectors.shape[:3], self.gmem.k.shape[2]
        group, block = heads // key_heads, lax.axis_index("block")
        within = head + 1 - self.coords[2] * group
        later = (block + BLOCKS_PER_SM * target.current().num_sms) * group
        row, chunk, head = chunks.unravel(
            jnp.where(within < group, block * group + within, later), count, heads
        )

        @pl.when(row < batch)
        def _() -> None:
            for source in self.gmem.dout, self.gmem.dv, self.gmem.u:
                tiles.prefetch(source, (row, chunk * CHUNK, head), self.smem.u)

    def _score_gradients(self, vectors: Ref) -> tuple[jax.Array, jax.Array]:
        """Writes the gradients of `Q Kᵀ` and `K Kᵀ`, but for a power of two in each column.

        A read and a write must see the same rounding, or their terms would not cancel in the gradient of
        `g`. But `beta` may be 0, so the write cannot have it as a factor. Gives the powers, and `dv · u`.
        """
        smem, (i, j), dtype = self.smem, chunks.indices(), self.smem.q.dtype
        significand, power = _significand_and_power(by_column(vectors.at[chunks.WRITE]))
        weights, power = compute_now((chunks.decays(vectors) * columns(significand), power.astype(dtype)))
        q_norm, k_norm = (by_row(vectors.at[which]) for which in (chunks.Q_NORM, chunks.K_NORM))

        def times_u(cotangent: Ref) -> jax.Array:
            return wait_unrolled(_multiply(self._by_token(cotangent), self._by_token(smem.u)))[0]

        def write(which: int, scores: jax.Array) -> None:
            smem_tiles.write(self.scores_smem.at[which, 0], compute_now(scores).astype(dtype))

        plgpu.barrier_wait(self.values_loaded)
        write(0, times_u(smem.dout) * weights * rows(q_norm * self.scale))
        scores = times_u(smem.dv)
        dots = _diagonal(scores)
        write(1, jnp.where(j < i, scores * weights * rows(-k_norm), 0))
        plgpu.commit_smem()  # Every warp's wgmma reads all their rows.
        return power, dots

    def _through_state(self, x_smem: Ref, state_smem: Ref, factor: jax.Array) -> jax.Array:
        gemm = _multiply(self._by_token(x_smem), Tile(state_smem, False))
        return wait_unrolled(gemm)[0] * rows(factor)

    def _read_gradient(self, which: int, factor: jax.Array, power: jax.Array) -> jax.Array:
        """A subtile of the gradient of the queries, or if `which` is 1, of the keys as they read."""
        smem = self.smem
        total = self._through_state((smem.dout, smem.dv)[which], smem.states, factor)
        scores = smem_tiles.read(self.scores_smem.at[which, 0]) * columns(power)
        return wait_unrolled(_multiply(scores, Tile(smem.k, False), total))[0]

    def _run_subtile(self, factors: _HeadFactors, dots: _Dots, dq: jax.Array, dk: jax.Array) -> Any:
        """Adds one head's terms to a subtile of dQ and of dK."""
        smem, q_smem, k_smem = self.smem, self.smem.q.at[0], self.smem.k.at[0]
        plgpu.barrier_wait(self.subtile_loaded)
        read = self._read_gradient(0, factors.q_state, factors.column_power)
        q_dots, dq = _add_dots(dots.q, read, q_smem), _add(dq, read)

        written = self._through_state(smem.u, smem.dstates, factors.to_end)
        end_dots = _add_dots(dots.end, written, k_smem)
        for which, reader in enumerate((smem.q, smem.k)):
            written = _multiply(Tile(self.scores_smem.at[which], False), Tile(reader, False), written)
        (written,) = wait_unrolled(written)
        write_dots, dk = _add_dots(dots.write, written, k_smem), _add(dk, written * rows(factors.power))

        read = self._read_gradient(1, -factors.k_state, factors.column_power)
        k_dots, dk = _add_dots(dots.k, read, k_smem), _add(dk, read)

        (both,) = wait_unrolled(_multiply(Tile(smem.states, False), Tile(smem.dstates, False)))
        state_dots = dots.state + _diagonal(both)
        plgpu.commit_smem()  # Every warp is done with the buffers that TMA fills next.
        return _Dots(q_dots, k_dots, write_dots, end_dots, state_dots), dq, dk

    def run_head(self, head: jax.Array, dq: _HeadSums, dk: _HeadSums) -> tuple[_HeadSums, _HeadSums]:
        gmem, smem, at = self.gmem, self.smem, (self.coords[0], head, self.chunk)
        for source, destination in (gmem.dout, smem.dout), (gmem.dv, smem.dv), (gmem.u, smem.u):
            tiles.load(source, (*self.coords[:2], head), self._values(destination), self.values_loaded)
        self._load_subtile(head, 0)
        vectors = self.vectors.at[at]
        wanted = chunks.Q_STATE, chunks.K_STATE, chunks.TO_END, chunks.K_NORM, chunks.WRITE
        q_state, k_state, to_end, k_norm, write = (by_row(vectors.at[i]) for i in wanted)
        (significand, power), decay = _significand_and_power(write), vectors[chunks.FROM_START, CHUNK - 1]
        column_power, value_dots = self._score_gradients(vectors)
        factors = _HeadFactors(q_state, k_state, to_end * significand, power, column_power)
        dots, dqs, dks = _Dots(*[tiles.zeros(CHUNK)] * 5), list(dq.subtiles), list(dk.subtiles)
        for i in range(len(dqs)):
            if i:
                self._load_subtile(head, i)
            if i == len(dqs) - 1:
                self._prefetch_next(head)
            dots, dqs[i], dks[i] = self._run_subtile(factors, dots, dqs[i], dks[i])
        # `dv` is `beta` times the gradient of the written value. The terms of `dots.write` may cancel.
        is_small = abs(write) < MIN_DIVISOR * k_norm
        dbeta = k_norm * jnp.where(is_small, dots.write / significand, value_dots / write)
        sums = TokenSums(dots.q + dots.k - dots.write * power, dots.end * power, dots.state * decay, dbeta)
        for which, row in enumerate(sums):
            self.sums[which, *at] = row
        return _HeadSums(dqs, dq.dots + dots.q), _HeadSums(dks, dk.dots + dots.k + dots.write * power)

    def store(self, totals: Sequence[_HeadSums], outputs: Sequence[Ref], head: jax.Array) -> None:
        """Takes dQ and dK back through the norms, if there are any, which are the same for each `head`."""
        stagings = [x.at[pl.ds(0, chunks.subtiles(self.gmem.k))] for x in (self.smem.dout, self.smem.dv)]
        factors = []
        if self.inputs_loaded is not None:
            for source, staging in zip(self.gmem[:2], stagings, strict=True):
                tiles.load(source, self.coords, staging, self.inputs_loaded)
            vectors = self.vectors.at[self.coords[0], head, self.chunk]
            norms = (by_row(vectors.at[i]) for i in (chunks.Q_NORM, chunks.K_NORM))
            factors = [total.dots * norm * norm for total, norm in zip(totals, norms, strict=True)]
            plgpu.barrier_wait(self.inputs_loaded)
        for which, (total, staging) in enumerate(zip(totals, stagings, strict=True)):
            for i, subtile in enumerate(total.subtiles):
                if factors:
                    radial = rows(factors[which]) * read_float32(staging.at[i])
                    subtile = smem_tiles.to_float32(subtile) - radial
                smem_tiles.write(staging.at[i], subtile.astype(staging.dtype))
            plgpu.commit_smem()  # TMA reads them next.
            for i in range(staging.shape[0]):
                plgpu.copy_smem_to_gmem(staging.at[i], tiles.window(outputs[which], self.coords, CHUNK, i))
        plgpu.wait_smem_to_gmem(0)


def gradients(
    inputs: ChunkOperands,
    vectors: jax.Array,
    last_product: jax.Array | None,
    scale: float,
    normalize_qk: bool,
) -> tuple[jax.Array, ...]:
    """Those of `q`, `k`, `g` and `beta`. `last_product` is each head's `⟨S, dS⟩` after the last token."""
    (batch, seq, key_heads, _), (_, heads, count), dtype = inputs.k.shape, vectors.shape[:3], inputs.k.dtype
    across, down, group = chunks.subtiles(inputs.k), chunks.subtiles(inputs.u), heads // key_heads

    def body(gmem: ChunkOperands, vectors: Ref, dq: Ref, dk: Ref, sums: Ref, *scratch: Any) -> None:
        row, chunk, key_head = chunks.unravel(lax.axis_index("block"), count, key_heads)
        block = _ChunkGradients(scale, (row, chunk * CHUNK, key_head), chunk, gmem, vectors, sums, *scratch)
        first = key_head * group
        zeros = _HeadSums([tiles.zeros(*SQUARE).astype(dtype)] * across, tiles.zeros(CHUNK))
        totals = fori_loop(0, group, lambda i, x: block.run_head(first + i, *x), (zeros, zeros))
        block.store(totals, (dq, dk), first)

    square, state = (tiles.buffers((), height, SWIZZLE_COLUMNS, dtype) for height in (CHUNK, down * WGMMA_M))
    wide, values = (tiles.buffers((), CHUNK, n * SWIZZLE_COLUMNS, dtype) for n in (max(across, down), down))
    scratch = (
        ChunkOperands(square, square, wide, wide, values, state, state),
        tiles.buffers((2,), *SQUARE, dtype),
        plgpu.Barrier(num_arrivals=3 * down),
        plgpu.Barrier(num_arrivals=4),
        plgpu.Barrier(num_arrivals=2 * across) if normalize_qk else None,
    )
    keys = jax.ShapeDtypeStruct(inputs.k.shape, dtype)
    outputs = (
        keys,
        keys,
        jax.ShapeDtypeStruct((len(TokenSums._fields), batch, heads, count, CHUNK), jnp.float32),
    )
    kernel = chunks.launch(body, "delta_gradients", batch * count * key_heads, outputs, scratch)
    dq, dk, stacked = kernel(inputs, vectors)
    sums, resets = TokenSums(*stacked), vectors[..., chunks.RESET, :]
    dg = log_decay_gradient(sums, resets, last_product)
    return dq, dk, *(lax.collapse(x, 2)[..., :seq].mT for x in (dg, sums.beta))
