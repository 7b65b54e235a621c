"""A mixture of experts for a few tokens, as two batched skinny GEMMs, bound by the chosen experts' bytes.

No rows are sorted or gathered. Each chosen expert multiplies all the tokens, which costs no more than one
token would, and each slot then picks its own token's result.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.formulas.activations import Activation
from pallas_kernels.formulas.int_packing import PackedInts
from pallas_kernels.gemm.dense.matmul import Operand
from pallas_kernels.gemm.skinny import matmul
from pallas_kernels.gemm.skinny.problem import SkinnyGemm, SkinnyTile, Store
from pallas_kernels.primitives.block_map import map_elements

MAX_TOKENS = 16

type Stack = jax.Array | PackedInts


def _batched_gemm(
    name: str,
    x: jax.Array,
    experts: jax.Array,
    stacks: Sequence[Stack],
    n: int,
    activation: Activation | None,
    biases: Sequence[jax.Array] = (),
) -> jax.Array:
    """For each of `experts`, `x` times its matrix in each stack: their `activation`, or one in float32."""

    def epilogue(tile: SkinnyTile, refs: Any) -> Store:
        shifts = []
        if biases:
            expert = jnp.minimum(refs[0][tile.batch], len(biases[0]) - 1)
            shifts = [tile.load(bias_gmem.at[pl.ds(expert, 1)], tile.n) for bias_gmem in refs[1:]]

        def store(out_gmem: Any, *sums: jax.Array) -> None:
            sums = tuple(y + b.astype(y.dtype) for y, b in zip(sums, shifts, strict=False)) or sums
            (y,) = map_elements(activation.forward, sums, tile.plan.layout) if activation else sums
            tile.store(out_gmem.at[tile.batch], tile.n, y)

        return store

    matrices = [stack if isinstance(stack, PackedInts) else Operand(stack) for stack in stacks]
    out_type = jax.ShapeDtypeStruct((len(experts) - 1, x.shape[1], n), x.dtype if activation else jnp.float32)
    extras = (experts, *biases) if biases else None
    return matmul.run(name, SkinnyGemm(x, matrices, n, out_type, epilogue, extras, matrix_ids=experts))


def _distinct(ids: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The chosen experts in order and then their number, and the rank of each of `ids` among them."""
    experts, limit = jnp.arange(count, dtype=jnp.int32), min(count, ids.size)
    chosen = (experts[:, None] == ids.reshape(1, -1)).any(1)
    up_to = (chosen[None] & (experts[None] <= experts[:, None])).sum(1, jnp.int32)
    rank = jnp.arange(limit + 1, dtype=jnp.int32)[:, None]
    return jnp.where(rank == limit, chosen[None], up_to[None] <= rank).sum(1, jnp.int32), up_to[ids] - 1


def forward(
    x: jax.Array,
    ids: jax.Array,
    weights: jax.Array,
    stacks: Sequence[Stack],
    biases: Sequence[jax.Array],
    *,
    activation: Activation,
    hidden: int,
) -> jax.Array:
    """For 16-bit `x[tokens, d]`, and `stacks` that end with `down`. An unused slot's id is past the last."""
    count, (tokens, d) = len(jax.tree.leaves(stacks)[0]), x.shape
    # One token seldom takes an expert twice, and finding the distinct ones is two launches more.
    chosen, rank = (jnp.append(ids, jnp.int32(ids.size)), None) if tokens == 1 else _distinct(ids, count)
    inner = _batched_gemm("moe_decode_activation", x[None], chosen, stacks[:-1], hidden, activation, biases)
    results = _batched_gemm("moe_decode_down", inner, chosen, stacks[-1:], d, None)
    own = results.swapaxes(0, 1) if rank is None else results[rank, jnp.arange(tokens)[:, None]]
    return jnp.where((ids < count)[..., None], own * weights[..., None], 0).sum(1).astype(x.dtype)
