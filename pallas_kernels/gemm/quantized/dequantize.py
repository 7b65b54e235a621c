"""int4 or int8 weights as a 16-bit matrix, for the dense GEMM's epilogues. Memory bounds it.

A warpgroup takes a few 64×64 blocks that lie side by side. Several share an SM, and overlap their copies.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.formulas.int_packing import QUANT_BLOCK, PackedInts
from pallas_kernels.gemm.epilogues.store import send_subtile, stage_subtile
from pallas_kernels.gemm.quantized.matmul import block_scales
from pallas_kernels.primitives import wgmma
from pallas_kernels.primitives.dequantize import wgmma_operand
from pallas_kernels.primitives.layouts import Ref

BLOCKS = 4  # of a warpgroup


def dequantize(w: PackedInts, shape: tuple[int, int], rows: jax.Array) -> jax.Array:
    """Each weight is rounded to float32, and then to the dtype of `rows`. TMA must take the result.

    The kernel takes the `rows` that the matrix will multiply, and does not read them. That keeps XLA from
    running it long before them, or once for both passes, and holding the result meanwhile.
    """
    w, dtype = w.regrouped(1), rows.dtype
    (down, across, *block), groups, width = w.codes.shape, w.groups_in(1), BLOCKS * QUANT_BLOCK

    def body(codes_gmem: Ref, scales_gmem: Ref, _: Ref, out_gmem: Ref, *scratch: Ref) -> None:
        codes_smem, scales_smem, slots_smem, arrived = scratch
        k, n = lax.axis_index("k"), lax.axis_index("n")
        plgpu.copy_gmem_to_smem(codes_gmem.at[pl.ds(k, 1), pl.ds(n * BLOCKS, BLOCKS)], codes_smem, arrived)
        window = pl.ds(w.group_of(k), groups), pl.ds(n * width, width)
        plgpu.copy_gmem_to_smem(scales_gmem.at[window], scales_smem, arrived)
        plgpu.barrier_wait(arrived)
        for i in range(BLOCKS):  # Transposed, a thread's weights share fewer scales.
            integers = wgmma_operand(codes_smem.at[0, i], dtype, transposed=False).astype(jnp.float32)
            weights = integers * block_scales(scales_smem, (0, i), groups, dtype, QUANT_BLOCK, n_axis=0)
            subtile_smem = stage_subtile(slots_smem, i, weights.astype(dtype), transposed=True)
            send_subtile(subtile_smem, out_gmem, jnp.int32(0), (k, n * BLOCKS + i))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # Shared memory must outlive the copies that read it.

    return target.launch(
        body,
        name=f"dequantize_int{block[0]}",
        auto_barriers=False,
        out_type=jax.ShapeDtypeStruct((1, *shape), dtype),
        scratch_types=(
            plgpu.SMEM((1, BLOCKS, *block), w.codes.dtype),
            plgpu.SMEM((groups, width), jnp.float32),
            plgpu.SMEM((BLOCKS, QUANT_BLOCK, QUANT_BLOCK), dtype, transforms=wgmma.SWIZZLED),
            plgpu.Barrier(num_arrivals=2),
        ),
        grid=(down, pl.cdiv(across, BLOCKS)),
        grid_names=("k", "n"),
    )(w.codes, w.scales, rows)[0]
