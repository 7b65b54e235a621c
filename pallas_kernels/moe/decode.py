"""A mixture of experts for a few tokens, as two batched skinny GEMMs, bound by the chosen experts' bytes.

No rows are sorted or gathered. Each chosen expert multiplies all the tokens, which costs no more than one
token would, and each slot then picks its own token's result.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.formulas.activations import swiglu
from pallas_kernels.formulas.int_packing import PackedInts
from pallas_kernels.gemm.dense.matmul import Operand
from pallas_kernels.gemm.skinny import matmul
from pallas_kernels.gemm.skinny.problem import SkinnyGemm, SkinnyTile, Store

MAX_TOKENS = 16

type Stack = jax.Array | PackedInts


def _batched_gemm(
    name: str, x: jax.Array, experts: jax.Array, stacks: list[Stack], n: int, dtype: Any, combine: Callable
) -> jax.Array:
    """For each of `experts`, `combine` of `x` times its matrix in each stack, as `[tokens, n]`."""

    def epilogue(tile: SkinnyTile, _: None) -> Store:
        return lambda out_gmem, *sums: tile.store(out_gmem.at[tile.batch], tile.n, combine(*sums))

    matrices = [stack if isinstance(stack, PackedInts) else Operand(stack) for stack in stacks]
    out_type = jax.ShapeDtypeStruct((len(experts) - 1, x.shape[1], n), dtype)
    return matmul.run(name, SkinnyGemm(x, matrices, n, out_type, epilogue, matrix_ids=experts))


def _distinct(ids: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The chosen experts in order and then their number, and the rank of each of `ids` among them."""
    experts, limit = jnp.arange(count, dtype=jnp.int32), min(count, ids.size)
    chosen = (experts[:, None] == ids.reshape(1, -1)).any(1)
    up_to = (chosen[None] & (experts[None] <= experts[:, None])).sum(1, jnp.int32)
    rank = jnp.arange(limit + 1, dtype=jnp.int32)[:, None]
    return jnp.where(rank == limit, chosen[None], up_to[None] <= rank).sum(1, jnp.int32), up_to[ids] - 1


def forward(
    x: jax.Array, ids: jax.Array, weights: jax.Array, gate: Stack, up: Stack, down: Stack, *, hidden: int
) -> jax.Array:
    """For 16-bit `x[tokens, d]`, with `hidden` columns in `gate`. An unused slot's id is past the last."""
    count, (tokens, d) = len(jax.tree.leaves(gate)[0]), x.shape
    # One token seldom takes an expert twice, and finding the distinct ones is two launches more.
    chosen, rank = (jnp.append(ids, jnp.int32(ids.size)), None) if tokens == 1 else _distinct(ids, count)
    inner = _batched_gemm("moe_decode_swiglu", x[None], chosen, [gate, up], hidden, x.dtype, swiglu)
    results = _batched_gemm("moe_decode_down", inner, chosen, [down], d, jnp.float32, lambda sums: sums)
    own = results.swapaxes(0, 1) if rank is None else results[rank, jnp.arange(tokens)[:, None]]
    return jnp.where((ids < count)[..., None], own * weights[..., None], 0).sum(1).astype(x.dtype)
