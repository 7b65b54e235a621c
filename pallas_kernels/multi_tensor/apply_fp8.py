"""`map_leaves` over matrices of one shape, which also writes the fp8 codes of the rule's last result.

Memory bounds it. A program runs the rule over a block strip by strip, and gathers that result in shared
memory. Then it writes the block's codes in both layouts, as `cast_transpose` does.

No program knows its matrix's amax, so it casts under a guess at the scale, and reports its block's amax.
A second launch casts again any matrix whose guess was wrong, so the codes never depend on the guess.
Scales are powers of two, and in training the last step's is nearly always right.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.formulas.dtypes import accumulation_dtype
from pallas_kernels.formulas.elementwise import ElementIndex, ElementwiseRule, Leaf
from pallas_kernels.formulas.fp8_scaling import E4M3, Fp8Matrix, scale_for
from pallas_kernels.multi_tensor import apply
from pallas_kernels.multi_tensor.apply import FlatBuffers, MultiTensorOutputs
from pallas_kernels.primitives import barriers, dynamic_refs, layouts, masked
from pallas_kernels.primitives.indexing import divide, fori_loop, iota
from pallas_kernels.primitives.layouts import Ref
from pallas_kernels.rowwise import cast_transpose
from pallas_kernels.rowwise.cast_transpose import BLOCK, ROW_MAJOR

MAX_LEAVES = 56  # as `apply.MAX_LEAVES`, with eight arrays to a leaf
STRIP, STRIP_LAYOUT = (8, BLOCK[1]), layouts.row_layout(32, 4)
PROGRAMS_PER_SM = 6  # in the second launch. Most of them find the guess right, and exit.


def _update_block(
    rule: ElementwiseRule,
    tables: Sequence[Any],
    leaf: jax.Array,
    at: tuple[jax.Array, jax.Array],
    refs: Sequence[Ref],
    written: int,
    block_smem: Ref,
) -> tuple[jax.Array, jax.Array]:
    """Runs the rule, and leaves its last result in `block_smem`. Gives its amax, and the sum of the terms."""
    (rows, width), loaded = refs[0].shape, [*refs[: rule.overwrites], *refs[written:]]
    strips = BLOCK[0] // STRIP[0]

    def load(i: jax.Array | int) -> list[jax.Array]:
        """After the last strip comes one beyond the edge, which costs no traffic."""
        number = jnp.where(i < strips, at[0] * strips + i, pl.cdiv(rows, STRIP[0]))
        return [masked.load(ref, (number, at[1]), STRIP, STRIP_LAYOUT) for ref in loaded]

    def strip(i: jax.Array, carry: Any) -> Any:
        # Too few programs fit on an SM for one's loads to hide behind another's arithmetic.
        (arrays, amaxes, total), prefetched, place = carry, load(i + 1), (at[0] * strips + i, at[1])
        row, column = (iota(STRIP, axis, STRIP_LAYOUT) + place[axis] * STRIP[axis] for axis in range(2))
        indices = row.astype(jnp.uint32) * width + column.astype(jnp.uint32)
        results, terms = rule(ElementIndex(leaf, indices), tables, *arrays)
        for ref, values in zip(refs, results, strict=False):
            masked.store(ref, place, values, STRIP_LAYOUT)
        # Beyond the edge, the rule may make anything of zeros.
        last = jnp.where((row < rows) & (column < width), results[-1], 0)
        block_smem[pl.ds(i * STRIP[0], STRIP[0])] = last
        amaxes = jnp.maximum(amaxes, abs(last.astype(jnp.float32)))
        return prefetched, amaxes, total if terms is None else total + terms

    dtypes = jnp.float32, accumulation_dtype(*(x.dtype for x in (*refs, *tables)))
    zeros = (plgpu.layout_cast(jnp.zeros(STRIP, dtype), STRIP_LAYOUT) for dtype in dtypes)
    _, amaxes, total = fori_loop(0, strips, strip, (load(0), *zeros))
    return amaxes.max(1).max(), total.sum(1).sum()


def _recast(
    matrices: Sequence[jax.Array], codes: Sequence[Leaf], guesses: jax.Array, scales: jax.Array
) -> list[Fp8Matrix]:
    """Each matrix's `codes`, written again in place if its scale is not its guess."""
    blocks_m, blocks_n = cast_transpose.grid(matrices[0].shape)
    per_leaf = min(blocks_m * blocks_n, pl.cdiv(PROGRAMS_PER_SM * target.current().num_sms, len(matrices)))
    shapes = [(1, 1), *(x.shape for x in (*codes[0], matrices[0]))]

    def body(guesses_gmem: Ref, scales_gmem: Ref, given_gmem: Any, *new_scales_gmem: Ref) -> None:
        leaves_gmem = [(own, *given) for own, given in zip(new_scales_gmem, given_gmem, strict=True)]
        leaf, number, refs = dynamic_refs.select(leaves_gmem, [per_leaf] * len(matrices), shapes, written=3)
        (scale_gmem, *codes_gmem, matrix_gmem), scale = refs, scales_gmem[leaf]

        @pl.when(number == 0)
        def _() -> None:
            splat = plgpu.layout_cast(jnp.full(STRIP, scale), STRIP_LAYOUT)
            masked.store(scale_gmem, (0, 0), splat, STRIP_LAYOUT)

        def recast(iteration: jax.Array, _: None) -> None:
            at = divide(number + iteration * per_leaf, blocks_n)
            block = masked.load(matrix_gmem, at, BLOCK, ROW_MAJOR)
            cast_transpose.store(block.astype(jnp.float32) * (1 / scale), at, *codes_gmem)

        iterations = divide(blocks_m * blocks_n - number + per_leaf - 1, per_leaf)[0]
        fori_loop(0, jnp.where(scale == guesses_gmem[leaf], 0, iterations), recast, None)

    given = [(*map(target.ref_to, pair), matrix) for pair, matrix in zip(codes, matrices, strict=True)]
    own_scales = target.launch(
        body,
        name="fp8_recast",
        auto_barriers=False,  # No thread reads what another writes.
        approx_math=True,
        out_type=[jax.ShapeDtypeStruct((1,), jnp.float32)] * len(matrices),
        grid=(len(matrices) * per_leaf,),
        grid_names=("block",),
    )(guesses, scales, given)
    return [
        Fp8Matrix(scale, *map(target.value_of, refs[:2]))
        for scale, refs in zip(own_scales, given, strict=True)
    ]


def map_matrices(
    rule: ElementwiseRule,
    tables: Sequence[jax.Array],
    packs: FlatBuffers,
    matrices: Sequence[Leaf],
    guesses: jax.Array,
) -> MultiTensorOutputs:
    """As `map_leaves`, but a leaf's results end in the `Fp8Matrix` of the rule's last, of 16 bits."""
    shape, types = matrices[0][0].shape, rule.result_types(tables, (*packs.buffers, *matrices[0])).arrays
    blocks_m, blocks_n = cast_transpose.grid(shape)
    per_leaf, shapes = blocks_m * blocks_n, [(shape[1], blocks_m * BLOCK[0]), shape]

    def program(tables_gmem: Any, leaves_gmem: Any, extra: Any, block_smem: Ref) -> jax.Array:
        guesses_gmem, (codes_gmem, amaxes_gmem) = extra
        all_refs = [(*codes, *own) for codes, own in zip(codes_gmem, leaves_gmem, strict=True)]
        programs, all_shapes = [per_leaf] * len(matrices), shapes + [shape] * len(leaves_gmem[0])
        leaf, number, refs = dynamic_refs.select(all_refs, programs, all_shapes, written=2 + len(types))
        at, inverse = divide(number, blocks_n), 1 / guesses_gmem[leaf]
        amax, total = _update_block(rule, tables_gmem, leaf, at, refs[2:], len(types), block_smem)
        barriers.sync_threads()  # A thread now reads what others wrote.
        block = plgpu.load(block_smem, layout=ROW_MAJOR, optimized=False)
        amaxes_gmem[lax.axis_index("block")] = amax
        cast_transpose.store(block.astype(jnp.float32) * inverse, at, *refs[:2])
        return total

    count = per_leaf * len(matrices)
    code_types = [[jax.ShapeDtypeStruct(size, E4M3) for size in shapes]] * len(matrices)
    outputs, (codes, amaxes) = apply.launch(
        program,
        rule,
        tables,
        packs,
        matrices,
        count=count,
        name=f"{rule.name}_fp8",
        extra=(guesses, (code_types, jax.ShapeDtypeStruct((count,), jnp.float32))),
        scratch_types=[plgpu.SMEM(BLOCK, types[-1].dtype)],
    )
    scales = scale_for(amaxes.reshape(len(matrices), per_leaf).max(1))
    rounded = _recast([results[-1] for results in outputs.leaves], codes, guesses, scales)
    return outputs._replace(leaves=[(*own, *w) for own, w in zip(outputs.leaves, rounded, strict=True)])
