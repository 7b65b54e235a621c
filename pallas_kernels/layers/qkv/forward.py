"""From the QKV GEMM to `q`, `k` and `v`, in 16 bits and in fp8.

The epilogue adds the bias and writes three arrays. It also norms and rotates heads of 64 or 128, which are
whole subtiles. Heads of other sizes are normed and rotated by one memory-bound pass over `q` and `k`.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import target
from pallas_kernels.gemm.dense.gemm import DenseGemm
from pallas_kernels.gemm.epilogues.elementwise import SUBTILE, Fragment, Subtile, in_strips
from pallas_kernels.layers.qkv.heads import (
    HeadBlocks,
    Heads,
    Pieces,
    from_table,
    in_float32,
    rotated,
    unit_factor,
)
from pallas_kernels.primitives.indexing import fori_loop, padded
from pallas_kernels.primitives.layouts import WGMMA, Ref

EPILOGUE_DIMS = (SUBTILE, 2 * SUBTILE)
WGMMA_COLUMNS = 8  # An accumulator can be sliced at multiples of these.


def _normed(head: Pieces, factor: jax.Array, weight: Pieces) -> Pieces:
    return [x * factor * w for x, w in zip(head, weight, strict=True)]


def _parts_padded(x: Any, widths: Sequence[int], axis: int) -> jax.Array:
    """`x`, whose `axis` has parts of these `widths`, with each part padded to whole subtiles."""
    if not any(width % SUBTILE for width in widths):
        return x
    padding = [[(0, -width % SUBTILE * (i == axis)) for i in range(x.ndim)] for width in widths]
    return jnp.concatenate([*map(jnp.pad, lax.split(x, widths, axis), padding)], axis)


def _split(gemm: DenseGemm, scale: Any, bias: Any, widths: Mapping[str, int]) -> list[jax.Array]:
    """The columns of `scale · gemm + bias`, as arrays of these `widths`."""
    sizes = list(widths.values())
    starts = [0, *itertools.accumulate(pl.cdiv(size, SUBTILE) for size in sizes)]

    def finish(fragment: Fragment) -> None:
        y, column = fragment.acc, fragment.column
        if bias is not None:
            (y,) = in_strips(lambda y, shift: [y + shift], y, fragment.columns("bias", column))
        each = zip(widths, itertools.pairwise(starts), strict=True)
        fragment.write(
            y, *(Subtile(name, column - i, when=(column >= i) & (column < j)) for name, (i, j) in each)
        )

    gemm = gemm.with_columns(lambda w: _parts_padded(w, sizes, 0 if gemm.transposed[1] else 1))
    inputs = {"row_scale": scale, "bias": None if bias is None else _parts_padded(bias, sizes, 0)}
    outputs = {name: jax.ShapeDtypeStruct((gemm.problem.m, n), gemm.dtype) for name, n in widths.items()}
    out = gemm.fused("qkv_split", finish, inputs, outputs)
    return [out[name] for name in outputs]


def _finished_in_epilogue(
    gemm: DenseGemm, scale: Any, bias: Any, heads: Heads, keep: bool
) -> list[jax.Array]:
    tokens, dtype, width, pairs = gemm.problem.m, gemm.dtype, heads.dim // SUBTILE, heads.pairs
    starts = (0, heads.counts[0], heads.counts[0] + heads.counts[1])

    def cut(blocks: Pieces, *ends: int) -> Pieces:
        """The columns of `blocks`, cut afresh. That only renames registers."""
        whole = jnp.concatenate(blocks, 1)
        return [whole[:, start:end] for start, end in itertools.pairwise((0, *ends)) if start < end]

    halves, subtile_ends = (heads.dim // 2, heads.dim), range(SUBTILE, heads.dim + 1, SUBTILE)

    def finish(fragment: Fragment) -> None:
        head = fragment.column
        subtiles = [fragment.acc[:, i * SUBTILE : (i + 1) * SUBTILE] for i in range(width)]
        if bias is not None:
            for i, subtile in enumerate(subtiles):
                shift = fragment.columns("bias", head * width + i)
                subtiles[i] = (subtile.astype(jnp.float32) + shift).astype(dtype)

        def value() -> None:
            for i, subtile in enumerate(subtiles):
                fragment.write(subtile, Subtile("v", (head - starts[2]) * width + i))

        def query_or_key() -> None:
            for i, subtile in enumerate(subtiles if keep else ()):
                fragment.write(subtile, Subtile("raw", head * width + i))
            is_k = head >= starts[1]
            y = in_float32(cut(subtiles, *halves))
            if heads.norms:
                factor = unit_factor(y, heads.dim, heads.eps, WGMMA)
                columns = (is_k.astype(jnp.int32) * width + i for i in range(width))
                y = _normed(
                    y, factor, cut([fragment.columns("norms", column) for column in columns], *halves)
                )
            if pairs:
                cos, sin = map(from_table, cut(fragment.inputs, pairs, 2 * pairs))
                y = rotated(cut(y, pairs, 2 * pairs, heads.dim), cos, sin)
            for i, subtile in enumerate(cut([x.astype(dtype) for x in y], *subtile_ends)):
                in_k = Subtile("k", (head - starts[1]) * width + i, when=is_k)
                fragment.write(subtile, Subtile("q", head * width + i, when=~is_k), in_k)

        fragment.cond(head < starts[2], query_or_key, value)

    counts: dict[str, int] = dict(zip("qkv", heads.counts, strict=True))
    if keep:
        counts["raw"] = starts[2]
    outputs = {name: jax.ShapeDtypeStruct((tokens, n * heads.dim), dtype) for name, n in counts.items()}
    table = None if (bits := heads.table(dtype)) is None else padded(bits, SUBTILE)
    norms = jnp.concatenate(heads.norms) if heads.norms else None
    out = gemm.fused(
        "qkv",
        finish,
        {"row_scale": scale, "bias": bias, "table": table, "norms": norms},
        outputs,
        reads=lambda head: [Subtile("table", i) for i in range(pl.cdiv(2 * pairs, SUBTILE))],
        width=width,
        extra_registers=24 * width,
    )
    return [out[name] for name in outputs]


def finished_in_pass(raw: jax.Array, heads: Heads) -> Sequence[jax.Array]:
    """`q` and `k`. A warpgroup takes a few tokens, and loads each head while it works on the one before.

    With too few tokens to fill the GPU, it takes one head.
    """
    blocks, firsts = HeadBlocks(heads), (0, heads.counts[0], sum(heads.counts[:2]))
    row_blocks = pl.cdiv(len(raw), blocks.shape[0])
    by_head = row_blocks < target.current().num_sms

    def body(raw_gmem: Ref, table_gmem: Ref, norms_gmem: Sequence[Ref], *outs_gmem: Ref) -> None:
        rows, own = lax.axis_index("block"), lax.axis_index("head")
        rotation, y = blocks.rotation(table_gmem, rows), blocks.load(raw_gmem, rows, own if by_head else 0)

        def finisher(part: int) -> Callable[[jax.Array, Pieces], None]:
            weight = in_float32(blocks.load(norms_gmem[part], rows, broadcast=True)) if norms_gmem else []

            def finish(head: jax.Array, y: Pieces) -> None:
                y = in_float32(y)
                y = _normed(y, unit_factor(y, heads.dim, heads.eps, blocks.layout), weight) if weight else y
                for i, piece in enumerate(rotated(y, *rotation) if rotation else y):
                    blocks.store(outs_gmem[part], rows, head - firsts[part], i, piece)

            return finish

        def in_turn(finish: Callable[[jax.Array, Pieces], None], head: jax.Array, y: Pieces) -> Pieces:
            following = blocks.load(raw_gmem, rows, head + 1)
            finish(head, y)
            return following

        if by_head:
            return lax.cond(
                own < firsts[1], *(functools.partial(finisher(part), own, y) for part in range(2))
            )
        for part in range(2):
            y = fori_loop(firsts[part], firsts[part + 1], functools.partial(in_turn, finisher(part)), y)
        return None

    out_type = [jax.ShapeDtypeStruct((len(raw), count * heads.dim), raw.dtype) for count in heads.counts[:2]]
    grid: dict[str, Any] = dict(grid=(firsts[2] if by_head else 1, row_blocks), grid_names=("head", "block"))
    kernel = target.launch(body, name="qk_heads", approx_math=True, out_type=out_type, **grid)
    return kernel(raw, heads.table(raw.dtype), [weight[None] for weight in heads.norms or ()])


def qkv(
    gemm: DenseGemm, scale: jax.Array | None, bias: jax.Array | None, heads: Heads, *, keep: bool
) -> list[jax.Array]:
    """`q`, `k` and `v` as matrices, of a `gemm` whose rows may have a `scale` yet to be applied.

    With `keep` and norms, the "raw" `q` and `k` from before the norms follow, as one matrix.
    """
    q, k, v = (count * heads.dim for count in heads.counts)
    keep = keep and bool(heads.norms)
    if heads.is_plain:
        return _split(gemm, scale, bias, {"q": q, "k": k, "v": v})
    if heads.dim in EPILOGUE_DIMS and heads.pairs % WGMMA_COLUMNS == 0:
        return _finished_in_epilogue(gemm, scale, bias, heads, keep)
    raw, values = _split(gemm, scale, bias, {"raw": q + k, "v": v})
    return [*finished_in_pass(raw, heads), values, *[raw] * keep]
