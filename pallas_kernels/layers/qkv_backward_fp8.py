"""The pass of `qkv_backward`, ending in fp8 rows.

A row's scale needs all of its heads, so here a warpgroup takes one token at a time, and a block's rows are
that token's heads. It has many tokens, to sum the norms' gradients, and prefetches the next into L2.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.formulas.fp8_scaling import E4M3, Fp8Rows, scale_for
from pallas_kernels.layers.qkv import Heads, from_table
from pallas_kernels.layers.qkv_backward import VECTOR, through_head
from pallas_kernels.primitives import layouts, masked, tma
from pallas_kernels.primitives.indexing import divide
from pallas_kernels.primitives.layouts import WARPGROUP_SIZE, Ref

PROGRAMS, NORMED_PROGRAMS = 6, 4  # as many as an SM's registers hold at once
MAX_BLOCKS = 6  # of a token, which must stay in registers


def _heads_at_once(heads: Heads) -> int:
    return WARPGROUP_SIZE * VECTOR // (heads.dim // 2)


def suits(heads: Heads) -> bool:
    """Whether a token's heads fit, and keep most of the threads busy."""
    rows = _heads_at_once(heads)
    count = sum(pl.cdiv(heads_in_part, rows) for heads_in_part in heads.counts)
    return count <= MAX_BLOCKS and sum(heads.counts) > count * rows / 2


def _body(heads: Heads, programs: int, inputs: dict[str, Any], out: dict[str, Ref]) -> None:
    shape = rows, half = _heads_at_once(heads), heads.dim // 2
    layout, program = layouts.row_layout(half // VECTOR, VECTOR), lax.axis_index("program")

    def halves(ref: Ref, block: int = 0, **options: bool) -> list[jax.Array]:
        return [masked.load(ref, (jnp.int32(block), i), shape, layout, **options) for i in range(2)]

    def one_token(iteration: jax.Array, dweights: list[Any]) -> list[Any]:
        token, dweights = program + iteration * programs, list(dweights)
        for ref in (*inputs["dy"], *inputs["z"]):
            tma.prefetch_bulk(ref, token + programs, ref.shape[1] * heads.dim * ref.dtype.itemsize)
        rotation = [*map(from_table, halves(inputs["table"].at[token], broadcast=True))]
        held = []
        for part, count in enumerate(heads.counts):
            own = pl.ds(sum(heads.counts[:part]), count)
            weight = heads.norms and part < 2 and halves(inputs["norms"][part], broadcast=True)
            for block in range(pl.cdiv(count, rows)):
                dy = halves(inputs["dy"][part].at[token], block)
                z = halves(inputs["z"][0].at[token, own], block) if weight else dy  # Only a norm needs it.
                dz, _, dweight = through_head(dy, z, part < 2 and rotation, weight, heads.eps, layout)
                held += [(own, (jnp.int32(block), i), x) for i, x in enumerate(dz)]
                for i, term in enumerate(dweight, 2 * part):
                    dweights[i] += term

        scale = scale_for(functools.reduce(jnp.maximum, (abs(x) for *_, x in held)).max(1).max())
        for own, at, x in held:
            masked.store(out["codes"].at[token, own], at, (x * (1 / scale)).astype(E4M3), layout)
        out["scales"][token] = scale
        return dweights

    iterations = divide(out["scales"].shape[0] - program + programs - 1, programs)[0]
    zeros = [plgpu.layout_cast(jnp.zeros(shape, jnp.float32), layout)] * 4 * bool(heads.norms)
    for i, total in enumerate(lax.fori_loop(jnp.int32(0), iterations, one_token, zeros)):
        out["norms"][program, i] = total.sum(0)


def backward(
    cotangents: Sequence[jax.Array], residuals: Sequence[jax.Array], heads: Heads
) -> tuple[Fp8Rows, Sequence[jax.Array]]:
    """The GEMM's gradient, and the norms'. With norms, `residuals` has the heads from before them."""
    tokens, dtype = len(cotangents[0]), cotangents[0].dtype
    programs = min(tokens, (NORMED_PROGRAMS if heads.norms else PROGRAMS) * target.current().num_sms)
    codes = jax.ShapeDtypeStruct((tokens, sum(heads.counts), heads.dim), E4M3)
    out_type = {"codes": codes, "scales": jax.ShapeDtypeStruct((tokens,), jnp.float32)}
    if heads.norms:
        out_type["norms"] = jax.ShapeDtypeStruct((programs, 4, heads.dim // 2), jnp.float32)
    arrays = {"dy": list(cotangents), "z": list(residuals), "table": heads.table(dtype)}
    inputs = jax.tree.map(lambda x: x.reshape(tokens, -1, heads.dim), arrays)
    out = target.launch(
        functools.partial(_body, heads, programs),
        name="fp8_dqkv",
        auto_barriers=False,  # No thread reads what another writes.
        approx_math=True,
        grid=(programs,),
        grid_names=("program",),
        out_type=out_type,
    )(inputs | {"norms": [weight[None] for weight in heads.norms or ()]})
    dnorms = [*out["norms"].sum(0).reshape(2, -1)] if heads.norms else []
    return Fp8Rows(out["codes"].reshape(tokens, -1), out["scales"]), dnorms
