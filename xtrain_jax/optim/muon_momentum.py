"""Muon's first stage as an op: the momentum of like leaves, and their matrices normalised and stacked."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.formulas.block_scaling import BLOCK_SIZE
from pallas_kernels.formulas.elementwise import Leaf
from pallas_kernels.formulas.momentum import MomentumRule
from pallas_kernels.multi_tensor import momentum
from pallas_kernels.multi_tensor.apply import MAX_LEAVES
from pallas_kernels.target import Target
from xtrain_jax.dispatch.checks import too_old
from xtrain_jax.dispatch.op import Args, Op, describe
from xtrain_jax.dispatch.primitive import apply
from xtrain_jax.ops.orthogonalize import Preconditioning, frobenius, normalized, reciprocal, row_squares
from xtrain_jax.optim.muon_layout import MuonLayout


def _in_rows(layout: MuonLayout, x: jax.Array) -> jax.Array:
    """`[batch, inputs, rows, unit]`, in which no row spans two matrices."""
    batch, inputs, outputs = layout.sizes(x.shape)
    return layout.flatten(x).reshape(batch, inputs, -1, layout.unit or outputs)


def _row_scales(layout: MuonLayout, squares: Sequence[jax.Array], eps: jax.Array) -> jax.Array:
    """One over its matrix's norm for each of `_in_rows`, `[batch, 1, rows, 1]`, from their `row_squares`."""
    parts = []
    for pair in zip(*(layout.cut(x, layout.unit) for x in squares), strict=True):
        norm = frobenius(*(x.reshape(len(x), -1) for x in pair))
        parts.append(jnp.tile(reciprocal(norm, eps), pair[0].shape[2]))
    return jnp.concatenate(parts, 2)[..., None]


@functools.partial(jax.jit, static_argnums=0)
def _squares(layout: MuonLayout, factors: jax.Array, leaf: Leaf) -> tuple[jax.Array, ...]:
    """The blend's `row_squares`, and the gradient's. Sums over rows of one shape share a pass."""
    blend, terms = MomentumRule().blend([factors], *leaf), MomentumRule()(None, [factors], *leaf).terms
    assert terms is not None
    return *row_squares(_in_rows(layout, blend)), _in_rows(layout, terms).sum(-1)


@functools.partial(jax.jit, static_argnums=0)
def _on_leaf(op: "Momentum", factors: jax.Array, eps: jax.Array, leaf: Leaf, scales: jax.Array) -> Args:
    (mu,), blend = MomentumRule()(None, [factors], *leaf).arrays, MomentumRule().blend([factors], *leaf)
    narrow = blend.dtype if blend.dtype == jnp.float64 else jnp.float16
    if op.preconditioning != "frobenius":
        return mu, *(normalized(x, op.preconditioning, eps).astype(narrow) for x in op.layout.split(blend))
    x = (_in_rows(op.layout, blend) * scales).astype(narrow).reshape(op.layout.sizes(mu.shape))
    mu, x = lax.optimization_barrier((mu, x))  # Or XLA would keep the old momentum for `x`.
    return mu, *op.layout.cut(x)


@dataclasses.dataclass(frozen=True)
class Momentum(Op):
    """Takes the stacked `MomentumFactors`, `eps`, and leaves `(mu, grad)` of one type.

    It gives each new `mu`; for each of the layout's parts a stack of all leaves' matrices, in float16 unless
    the factors are float64; and the gradients' squared norm. XLA reads each leaf twice, and the kernel once.
    """

    name = "muon_momentum"
    layout: MuonLayout
    preconditioning: Preconditioning

    def reference(self, factors: jax.Array, eps: jax.Array, leaves: Sequence[Leaf]) -> Args:
        sums = zip(*(_squares(self.layout, factors, leaf) for leaf in leaves), strict=True)
        *squares, of_grads = lax.optimization_barrier([jnp.concatenate(each) for each in sums])
        # The momentum changes in place, so it must wait until the sums have read it.
        waiting = [mu for mu, _ in leaves], _row_scales(self.layout, squares, eps)
        mus, scales = lax.optimization_barrier(waiting)
        each = zip(mus, leaves, jnp.split(scales, len(leaves)), strict=True)
        results = [_on_leaf(self, factors, eps, (mu, grad), scale) for mu, (_, grad), scale in each]
        mus, *parts = zip(*results, strict=True)
        return list(mus), [jnp.concatenate(part) for part in parts], of_grads.sum()

    def suits_kernel(self, factors: Any, eps: Any, leaves: Sequence[Any]) -> bool:
        """Each block must lie within one row of one matrix."""
        shape, is_frobenius = leaves[0][0].shape, self.preconditioning == "frobenius"
        has_blocks = (self.layout.unit or self.layout.sizes(shape)[2]) % BLOCK_SIZE == 0
        return (
            factors.dtype == jnp.float32
            and is_frobenius
            and has_blocks
            and self.layout.is_row_major(len(shape))
        )

    def unsupported_reason(self, target: Target, *avals: Any) -> str | None:
        return too_old(target)

    def kernel(self, factors: jax.Array, eps: jax.Array, leaves: Sequence[Leaf]) -> Args:
        outputs, blends = zip(
            *(momentum.advance(factors, x) for x in itertools.batched(leaves, MAX_LEAVES)), strict=True
        )
        _, inputs, width = self.layout.sizes(leaves[0][0].shape)
        unit = self.layout.unit or width
        blocks = -1, inputs, width // unit, unit // BLOCK_SIZE
        codes, norms = (
            jnp.concatenate(x).reshape(*blocks, x[0].shape[-1]) for x in zip(*blends, strict=True)
        )
        scales = norms * _row_scales(self.layout, row_squares(norms[..., 0]), eps)[..., None]
        x = (codes * (scales / momentum.UNIT)).astype(jnp.float16).reshape(-1, inputs, width)
        mus = [mu for output in outputs for (mu,) in output.leaves]
        return mus, self.layout.cut(x), sum(output.total for output in outputs)

    def describe(self, *avals: Any) -> str:
        return f"{len(avals[2])} of {describe(avals[2][0][0])}"

    def __call__(self, *args: Any) -> Args:
        """Leaves that the kernel cannot take stay with XLA under every setting."""
        return apply(self, *args) if self.suits_kernel(*args) else self.reference(*args)
