"""The float64 GEMM, on ordinary FMAs: in JAX 0.11, Pallas has no float64 tensor cores.

It is there so that gradient checks in float64 pass through a kernel. Each block sums one 64×64 tile of the
output as outer products, in the order of k.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.gemm.dense.matmul import Operand
from pallas_kernels.primitives import masked
from pallas_kernels.primitives.indexing import padded
from pallas_kernels.primitives.layouts import WGMMA_M, Ref

UNROLL = 4


def _k_major(operand: Operand) -> jax.Array:
    """`[batch, k, extent]`, padded to whole tiles."""
    x = operand.array.mT if operand.k_minor else operand.array
    return padded(x.astype(jnp.float64), UNROLL, WGMMA_M)


def matmul(a: Operand, b: Operand) -> jax.Array:
    """`[batch, m, n]` in float64."""
    layout = plgpu.Layout.WGMMA
    batch, tiles = max(len(a.array), len(b.array)), (pl.cdiv(a.extent, WGMMA_M), pl.cdiv(b.extent, WGMMA_M))

    def body(a_gmem: Ref, b_gmem: Ref, out_gmem: Ref) -> None:
        matrix, within = divmod(lax.axis_index("tile"), tiles[0] * tiles[1])
        tile = divmod(within, tiles[1])

        def factor(gmem: Ref, k: jax.Array, axis: int) -> jax.Array:
            line = gmem.at[matrix if gmem.shape[0] > 1 else 0, k, pl.ds(tile[axis] * WGMMA_M, WGMMA_M)]
            values = plgpu.load(line, layout=layout.reduce(1 - axis), optimized=False)
            return lax.broadcast_in_dim(values, (WGMMA_M, WGMMA_M), (axis,))

        def accumulate(step: jax.Array, acc: jax.Array) -> jax.Array:
            for k in (step * UNROLL + i for i in range(UNROLL)):
                acc += factor(a_gmem, k, 0) * factor(b_gmem, k, 1)
            return acc

        zeros = plgpu.layout_cast(jnp.zeros((WGMMA_M, WGMMA_M), jnp.float64), layout)
        acc = lax.fori_loop(jnp.int32(0), jnp.int32(a_gmem.shape[1] // UNROLL), accumulate, zeros)
        masked.store(out_gmem.at[matrix], tile, acc, layout)

    return target.launch(
        body,
        name="gemm_float64",
        out_type=jax.ShapeDtypeStruct((batch, a.extent, b.extent), jnp.float64),
        grid=(batch * tiles[0] * tiles[1],),
        grid_names=("tile",),
    )(_k_major(a), _k_major(b))
