"""What the gated delta rule's kernels share: the algebra of one chunk of 64 tokens, and where its parts lie.

Let `D[i, j]` be the decay from token `j` to token `i`, `d` that from the chunk's start, `e` that to its end,
and `S` the state at its start. With `U` what each value differs by from the one that its key recalls,

    T = (I + strictly_lower(K Kᵀ · D) β)⁻¹        P = scale (Q Kᵀ · D) β
    U = T (V − d · K S)
    out = scale d · Q S + P U
    S ← d[-1] S + Kᵀ (e β · U)

Normalising `q` and `k` only changes the factors of rows and columns, so no normalised copy is ever made.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import target
from pallas_kernels.attention import tiles
from pallas_kernels.primitives import smem_tiles
from pallas_kernels.primitives.indexing import broadcast_along, divide, iota
from pallas_kernels.primitives.layouts import SWIZZLE_COLUMNS, WGMMA, WGMMA_M, Ref

CHUNK = WGMMA_M
SQUARE = CHUNK, CHUNK
MAX_HEAD_SIZE = 256


# The float32 vectors of a chunk and a head, each with an entry for every token.
K_STATE = 0  # the factor of `K S`
Q_STATE = 1  # of `Q S`
UPDATE = 2  # of `U` in the state's update
FROM_START = 3  # d
TO_END = 4  # e
RESET = 5  # the last token up to this one whose decay is total, or −1
LOG2_DECAY = 6  # summed over the tokens after that one
Q_NORM = 7  # what normalises q, or 1
K_NORM = 8
WRITE = 9  # β times that
SCAN_VECTORS, VECTORS = 4, 10  # A scan needs only the first few.


class Prepared(NamedTuple):
    """All that does not depend on the state. The first axes are `[batch, heads, chunks]`."""

    t: Ref
    p: Ref
    vectors: Ref

    @staticmethod
    def types(shape: tuple[int, ...], dtype: DTypeLike) -> "Prepared":
        """For gates of this `shape`, and queries of this `dtype`."""
        *batch, seq, heads = shape
        leading = *batch, heads, pl.cdiv(seq, CHUNK)
        square = jax.ShapeDtypeStruct((*leading, *SQUARE), dtype)
        return Prepared(square, square, jax.ShapeDtypeStruct((*leading, VECTORS, CHUNK), jnp.float32))


def subtiles(x: Ref) -> int:
    """How many cover one head."""
    return pl.cdiv(x.shape[-1], SWIZZLE_COLUMNS)


def unravel(index: jax.Array, *sizes: int) -> list[jax.Array]:
    """A flat index as a position in a grid whose axes after the first have these sizes."""
    found = []
    for size in reversed(sizes):
        index, position = divide(index, size)
        found.insert(0, position)
    return [index, *found]


def by_row(vector_ref: Ref) -> jax.Array:
    return plgpu.load(vector_ref, layout=tiles.ROWS, optimized=False)


def by_column(vector_ref: Ref) -> jax.Array:
    return plgpu.load(vector_ref, layout=tiles.COLUMNS, optimized=False)


def rows(vector: jax.Array) -> jax.Array:
    """A square whose row `i` is all `vector[i]`."""
    return broadcast_along(vector, SQUARE, 0, WGMMA)


def columns(vector: jax.Array) -> jax.Array:
    return broadcast_along(vector, SQUARE, 1, WGMMA)


def indices() -> tuple[jax.Array, jax.Array]:
    """Each element's row and column."""
    return iota(SQUARE, 0, WGMMA), iota(SQUARE, 1, WGMMA)


def read_float32(subtile_smem: Ref) -> jax.Array:
    return smem_tiles.to_float32(smem_tiles.read(subtile_smem))


def decays(vectors: Ref) -> jax.Array:
    """`D`. It is exactly 0 across a total decay, and nothing before one affects the entries after it."""
    (i, j), sums = indices(), vectors.at[LOG2_DECAY]
    reset = rows(by_row(vectors.at[RESET]).astype(jnp.int32))
    return jnp.where((reset <= j) & (j <= i), jnp.exp2(rows(by_row(sums)) - columns(by_column(sums))), 0)


def launch(body: Callable[..., None], name: str, blocks: int, outputs: Any, scratch: Any, **more: Any) -> Any:
    """A kernel on a flat grid, which places its own barriers."""
    options: Any = dict(auto_barriers=False, approx_math=True, reduction_scratch_bytes=0, **more)
    grid: Any = dict(grid=(blocks,), grid_names=("block",))
    return target.launch(body, name=name, out_type=outputs, scratch_types=scratch, **grid, **options)
