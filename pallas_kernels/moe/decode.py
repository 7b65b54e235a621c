"""A mixture of experts for a few tokens, as two thin products. It is bound by the chosen experts' bytes.

No rows are sorted or gathered. Each chosen expert is a job that multiplies all the tokens, which costs no
more than one, and each slot then picks its own token's result.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.formulas import activations
from pallas_kernels.formulas.int_packing import PackedInts
from pallas_kernels.gemm.skinny import matmul
from pallas_kernels.gemm.skinny.problem import Dense, Site, SkinnyGemm

MOST_TOKENS = 16

type Stack = jax.Array | PackedInts


def _products(
    name: str,
    x: jax.Array,
    jobs: jax.Array,
    stacks: list[Stack],
    out: tuple[int, Any],
    finish: Callable[..., Any],
) -> jax.Array:
    """`finish` of each job's products, with so many outputs of such a dtype."""

    def epilogue(site: Site, _: None) -> Callable[..., None]:
        return lambda out_gmem, *sums: site.store(out_gmem.at[site.job], site.tile, finish(*sums))

    matrices = [stack if isinstance(stack, PackedInts) else Dense(stack) for stack in stacks]
    out_type = jax.ShapeDtypeStruct((len(jobs) - 1, x.shape[1], out[0]), out[1])
    return matmul.run(name, SkinnyGemm(x, matrices, out[0], out_type, epilogue, jobs=jobs))


def _distinct(ids: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The chosen experts in order and then their number, and the place of each of `ids` among them."""
    experts, most = jnp.arange(count, dtype=jnp.int32), min(count, ids.size)
    chosen = (experts[:, None] == ids.reshape(1, -1)).any(1)
    up_to = (chosen[None] & (experts[None] <= experts[:, None])).sum(1, jnp.int32)
    place = jnp.arange(most + 1, dtype=jnp.int32)[:, None]
    return jnp.where(place == most, chosen[None], up_to[None] <= place).sum(1, jnp.int32), up_to[ids] - 1


def forward(
    x: jax.Array, ids: jax.Array, weights: jax.Array, gate: Stack, up: Stack, down: Stack, *, hidden: int
) -> jax.Array:
    """For 16-bit `x[tokens, d]`, with `hidden` columns in `gate`. An unused slot's id is past the last."""
    count, (tokens, d) = len(jax.tree.leaves(gate)[0]), x.shape
    # One token seldom takes an expert twice, and the search is two launches more.
    jobs, places = (jnp.append(ids, jnp.int32(ids.size)), None) if tokens == 1 else _distinct(ids, count)
    inner = _products("few_experts_swiglu", x[None], jobs, [gate, up], (hidden, x.dtype), activations.swiglu)
    results = _products("few_experts_down", inner, jobs, [down], (d, jnp.float32), lambda sums: sums)
    own = results.swapaxes(0, 1) if places is None else results[places, jnp.arange(tokens)[:, None]]
    return jnp.where((ids < count)[..., None], own * weights[..., None], 0).sum(1).astype(x.dtype)
