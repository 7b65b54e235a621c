"""A mixture of experts for a few tokens, as two thin products. It is bound by the chosen experts' bytes.

Nothing is sorted or gathered. Each chosen expert is a job, led by the first slot that chose it, and
multiplies all the tokens, which costs no more than one. Each slot then picks its own token's result.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels import blocks, silu_mul
from pallas_kernels.blocks import Ref
from pallas_kernels.gemm import thin, thin_codes, thin_dense
from pallas_kernels.gemm.quantized import Weights

MOST_TOKENS = 16

type Stack = jax.Array | Weights


def _columns(stack: Any, expert: jax.Array, tile: jax.Array) -> thin.Matrix:
    if isinstance(stack, Weights):
        return thin_codes.Columns(stack.codes.at[expert], stack.scales.at[expert], stack.group, tile)
    return thin_dense.Columns(stack.at[expert], tile)


def _products(
    name: str, x: jax.Array, experts: jax.Array, stacks: list[Stack], n: int, finish: Callable[..., jax.Array]
) -> jax.Array:
    """`finish` of the products of each job's `x[job]`, or of `x[0]`, with its expert's matrices `[k, n]`."""
    (_, rows, k), count = x.shape, len(jax.tree.leaves(stacks)[0])
    bits = max(stack.codes.shape[-2] if isinstance(stack, Weights) else 16 for stack in stacks)
    sizes = dict(k=k, n=n, jobs=len(experts), matrices=len(stacks))
    plan = thin.choose(rows, bits=bits, **sizes)

    def body(site: thin.Site, x_gmem: Ref, experts_gmem: Ref, stacks_gmem: Any, out_gmem: Ref) -> None:
        expert, rows_gmem = experts_gmem[site.job], x_gmem.at[site.job if len(x) > 1 else 0]

        def store(*sums: jax.Array) -> None:
            blocks.store(out_gmem.at[site.job], (0, site.tile), finish(*sums), plan.layout)

        @pl.when(expert < count)
        def _() -> None:
            w = [_columns(stack, expert, site.tile) for stack in stacks_gmem]
            site.finish(site.accumulate(w, site.fetch(w), lambda slab: site.load(rows_gmem, 0, slab)), store)

    dtype = jax.eval_shape(finish, *[jnp.float32(0)] * len(stacks)).dtype
    out_type = jax.ShapeDtypeStruct((len(experts), rows, n), dtype)
    return thin.launch(body, plan, name=name, out_type=out_type, approx_math=True, **sizes)(
        x, experts, stacks
    )


def forward(
    x: jax.Array, ids: jax.Array, weights: jax.Array, gate: Stack, up: Stack, down: Stack, *, hidden: int
) -> jax.Array:
    """For 16-bit `x[tokens, d]`, with `hidden` columns in `gate`. An unused slot's id is past the last."""
    count, slots = len(jax.tree.leaves(gate)[0]), ids.ravel()
    leaders = jobs = jnp.arange(ids.size, dtype=jnp.int32)
    if len(x) > 1:  # One token seldom takes an expert twice, and the search is a launch of its own.
        leaders = jnp.where(slots[:, None] == slots[None], jobs[None], ids.size).min(1)
        slots = jnp.where(leaders == jobs, slots, count)

    def swiglu(gates: jax.Array, ups: jax.Array) -> jax.Array:
        return silu_mul.gated(gates, ups).astype(x.dtype)

    inner = _products("few_experts_swiglu", x[None], slots, [gate, up], hidden, swiglu)
    results = _products("few_experts_down", inner, slots, [down], x.shape[1], lambda sums: sums)
    own = (
        results[leaders.reshape(ids.shape), jnp.arange(len(x))[:, None]]
        if len(x) > 1
        else results.swapaxes(0, 1)
    )
    return jnp.where((ids < count)[..., None], own * weights[..., None], 0).sum(1).astype(x.dtype)
