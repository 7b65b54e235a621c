"""Each chunk's `T`, `P` and vectors, which do not depend on the state.

A thread block is one warpgroup with one chunk of one head. Its steps wait for one another, so it is small
enough for several to share an SM. Together they are bound by memory and by the tensor cores about equally.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import tiles
from pallas_kernels.attention.softmax import LOG2_E
from pallas_kernels.delta import chunks
from pallas_kernels.delta.chunks import CHUNK, SQUARE, Prepared, by_column, by_row, columns, rows
from pallas_kernels.primitives import smem_tiles
from pallas_kernels.primitives.indexing import divide
from pallas_kernels.primitives.layouts import SWIZZLE_COLUMNS, Ref
from pallas_kernels.primitives.wgmma import Tile, multiply_unrolled, wait_unrolled

MIN_LOG_DECAY = -126 * math.log(2)  # Below it the decay is no normal float32, and counts as total.


def _sum_decays(g: jax.Array, vectors_smem: Ref) -> None:
    """A running sum that restarts at each total decay, which would swamp the small ones after it."""
    (i, j), g = chunks.indices(), columns(g)
    reset = jnp.where((j <= i) & (g < MIN_LOG_DECAY), j, -1).max(1)
    log2_decay = jnp.where((rows(reset) < j) & (j <= i), g, 0).sum(1) * LOG2_E
    vectors_smem[chunks.RESET] = reset.astype(jnp.float32)
    vectors_smem[chunks.LOG2_DECAY] = log2_decay
    vectors_smem[chunks.FROM_START] = jnp.where(reset < 0, jnp.exp2(log2_decay), 0)


def _inverse_norms(x_smem: Ref, eps: float | None) -> jax.Array:
    if eps is None:
        return tiles.zeros(CHUNK) + 1
    squares = sum(jnp.square(chunks.read_float32(x_smem.at[i])) for i in range(x_smem.shape[0]))
    return lax.rsqrt(jnp.sum(squares, 1) + eps)


def _write_factors(vectors_smem: Ref, scale: float) -> None:
    from_start, q_norm, k_norm, write = (
        by_row(vectors_smem.at[i]) for i in (chunks.FROM_START, chunks.Q_NORM, chunks.K_NORM, chunks.WRITE)
    )
    resets, sums = vectors_smem.at[chunks.RESET], vectors_smem.at[chunks.LOG2_DECAY]
    to_end = jnp.where(by_row(resets) == resets[CHUNK - 1], jnp.exp2(sums[CHUNK - 1] - by_row(sums)), 0)
    vectors_smem[chunks.TO_END] = to_end
    vectors_smem[chunks.K_STATE] = from_start * k_norm
    vectors_smem[chunks.Q_STATE] = from_start * q_norm * scale
    vectors_smem[chunks.UPDATE] = to_end * write


def _rounded(x: jax.Array) -> jax.Array:
    """LLVM would move a mask after the rounding, where it costs more and makes ptxas serialise the wgmmas."""
    return lax.optimization_barrier(x).astype(jnp.float16)


def _invert(n: jax.Array, n_smem: Ref, t_smem: Ref, refine: bool) -> jax.Array:
    """`(I − n)⁻¹` for a strictly lower `n`, by block substitution: a power series would overflow.

    `t` inverts the diagonal blocks, and each step doubles their size. The operands are float16, whose
    rounding is small beside that of a bfloat16 result. For a float16 result, `refine` adds a Newton step.
    """
    i, j = chunks.indices()
    n_tile, t_tile = Tile(n_smem, False), Tile(t_smem, False)

    def publish(smem: Ref, x: jax.Array) -> None:
        smem_tiles.write(smem.at[0], x)
        plgpu.commit_smem()  # Every warp's wgmma reads all the rows.

    def plus_times_t(t: jax.Array, x: jax.Array) -> jax.Array:
        return wait_unrolled(multiply_unrolled(_rounded(x), t_tile, t))[0]

    publish(n_smem, _rounded(n))
    t = jnp.where(i == j, 1, jnp.where(i ^ 1 == j, n, 0))
    for level in range(1, CHUNK.bit_length() - 1):
        rounded = _rounded(t)
        tn = multiply_unrolled(rounded, n_tile)
        plgpu.commit_smem()  # Every warp is done with the previous `t`.
        publish(t_smem, rounded)
        t = plus_times_t(t, jnp.where((i >> level) ^ 1 == j >> level, wait_unrolled(tn)[0], 0))
    if not refine:
        return t
    rounded = _rounded(t)
    t = rounded.astype(jnp.float32)
    (residual,) = wait_unrolled(multiply_unrolled(rounded, n_tile, jnp.where(i == j, 1 - t, -t)))
    plgpu.commit_smem()  # Every warp is done with both tiles.
    publish(n_smem, (n - n.astype(jnp.float16).astype(jnp.float32)).astype(jnp.float16))
    publish(t_smem, rounded)
    return plus_times_t(t, *wait_unrolled(multiply_unrolled(rounded, n_tile, residual)))


def _by_chunk(x: jax.Array) -> jax.Array:
    """`[batch, seq, heads]` as `[batch, heads, chunks, CHUNK]`. A token of zeros leaves the state alone."""
    x = jnp.pad(x.mT, ((0, 0), (0, 0), (0, -x.shape[1] % CHUNK)))
    return x.reshape(*x.shape[:2], -1, CHUNK)


def prepare(
    q: jax.Array, k: jax.Array, g: jax.Array, beta: jax.Array, scale: float, norm_eps: float | None
) -> Prepared:
    (batch, seq, heads), dtype = g.shape, q.dtype
    count, group = pl.cdiv(seq, CHUNK), heads // k.shape[2]

    def body(q_gmem: Ref, k_gmem: Ref, g_gmem: Ref, beta_gmem: Ref, outputs: Prepared, *scratch: Ref) -> None:
        q_smem, k_smem, n_smem, t_smem, vectors_smem, loaded = scratch
        row, chunk, head = chunks.unravel(lax.axis_index("block"), count, heads)
        for gmem, smem in (q_gmem, q_smem), (k_gmem, k_smem):
            tiles.load(gmem, (row, chunk * CHUNK, divide(head, group)[0]), smem, loaded)
        beta = by_row(beta_gmem.at[row, head, chunk])
        _sum_decays(by_column(g_gmem.at[row, head, chunk]), vectors_smem)

        plgpu.barrier_wait(loaded)
        q_norm, k_norm = (_inverse_norms(x, norm_eps) for x in (q_smem, k_smem))
        qk, kk = (multiply_unrolled(Tile(x, True), Tile(k_smem, True)) for x in (q_smem, k_smem))
        vectors_smem[chunks.Q_NORM], vectors_smem[chunks.K_NORM] = q_norm, k_norm
        vectors_smem[chunks.WRITE] = beta * k_norm
        qk, kk = wait_unrolled(qk, kk)
        plgpu.commit_smem()  # The vectors are whole, and Q and K's buffers are free to stage the results.

        _write_factors(vectors_smem, scale)
        weights, (i, j) = chunks.decays(vectors_smem), chunks.indices()
        weights *= columns(by_column(vectors_smem.at[chunks.WRITE]))
        smem_tiles.write(q_smem.at[0], (qk * weights * rows(q_norm * scale)).astype(dtype))
        t = _invert(jnp.where(j < i, kk * weights * rows(-k_norm), 0), n_smem, t_smem, dtype == jnp.float16)
        smem_tiles.write(k_smem.at[0], t.astype(dtype))
        plgpu.commit_smem()  # TMA reads them next.
        for smem, gmem in zip((k_smem.at[0], q_smem.at[0], vectors_smem), outputs, strict=True):
            plgpu.copy_smem_to_gmem(smem, gmem.at[row, head, chunk])
        plgpu.wait_smem_to_gmem(0)

    scratch = (
        *[tiles.buffers((), CHUNK, chunks.subtiles(k) * SWIZZLE_COLUMNS, dtype)] * 2,
        *[tiles.buffers((), *SQUARE, jnp.float16)] * 2,
        plgpu.SMEM((chunks.VECTORS, CHUNK), jnp.float32),
        plgpu.Barrier(num_arrivals=2 * chunks.subtiles(k)),
    )
    outputs = [Prepared.types(g.shape, dtype)]
    kernel = chunks.launch(body, "delta_prepare", batch * count * heads, outputs, scratch)
    return kernel(q, k, _by_chunk(g), _by_chunk(beta))[0]
