"""The Newton-Schulz iteration in its Gram form, on float16 GEMMs.

A step is `X ← P·X`, where `P = a·I + b·R + c·R²` and `R = X·Xᵀ`. The next step's `R` is then `P·R·P`, so
several steps can run on these small square matrices alone, and `X` is multiplied once, by the product of
their `P`s. All of them are polynomials in `R`. They therefore commute, and every product is symmetric.

Rounding gives `R` small negative eigenvalues, which each step multiplies by `a²`. So after two steps, and
every three from then on, the iteration restarts from `X`. On a nearly square `X` it does so at every step.
"""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from pallas_kernels import target
from pallas_kernels.gemm.dense.matmul import Operand, matmul
from pallas_kernels.gemm.dense.symmetric import symmetric_matmul
from pallas_kernels.primitives.indexing import padded

type Quintic = tuple[float, float, float]  # the coefficients of x, x³ and x⁵
SQUARE = 9 / 8  # Up to this aspect ratio, a restart at every step costs less than the GEMMs that it spares.


def _is_wide(x: jax.Array) -> bool:
    return x.shape[1] <= x.shape[2]


def _symmetric(a: Operand, b: Operand, *addend: jax.Array) -> jax.Array:
    """`symmetric_matmul`, or on another GPU than Hopper cuBLAS's GEMM, which computes both triangles."""
    if target.current().is_hopper:
        return symmetric_matmul(a, b, *addend)
    left, right = a.array if a.k_minor else a.array.mT, b.array.mT if b.k_minor else b.array
    if not addend:
        return left @ right
    c, (alpha, beta, gamma) = addend
    product = jnp.matmul(left, right, preferred_element_type=jnp.float32)
    return (alpha * product + beta * c + gamma * jnp.eye(c.shape[1], dtype=jnp.float32)[None]).astype(c.dtype)


@jax.jit
def _product(a: jax.Array, b: jax.Array, *addend: jax.Array) -> jax.Array:
    """`a·b`, of symmetric matrices that commute. Under `jit`, like calls are traced and lowered once.

    Rounded, they do so only nearly. With `bᵀ` for `b`, `P·R·P` would be `P·P·R`, whose error can diverge.
    """
    return _symmetric(Operand(a, k_minor=True), Operand(b), *addend)


@jax.jit
def _gram(x: jax.Array) -> jax.Array:
    """`x·xᵀ` or `xᵀ·x`, whichever is smaller."""
    operand = Operand(x, k_minor=_is_wide(x))
    return _symmetric(operand, operand)


@jax.jit
def _applied(q: jax.Array, x: jax.Array) -> jax.Array:
    """`q·x` or `x·q`, on the side that `_gram` keeps."""
    left, right = (q, x) if _is_wide(x) else (x, q)
    if not target.current().is_hopper:
        return left @ right
    return matmul(Operand(left, k_minor=True), Operand(right), x.dtype)


def _steps(x: jax.Array, quintics: Sequence[Quintic]) -> jax.Array:
    r, factors = _gram(x), []
    for a, b, c in quintics:
        if factors:
            r = _product(factors[-1], _product(r, factors[-1]))
        factors.append(_product(r, r, r, jnp.array([c, b, a], jnp.float32)))
    q, *rest = factors
    for p in rest:
        q = _product(p, q) if _is_wide(x) else _product(q, p)
    return _applied(q, x)


def newton_schulz(x: jax.Array, quintics: Sequence[Quintic]) -> jax.Array:
    """Each quintic in turn, on the singular values of the float16 `[batch, rows, columns]`, which are ≤ 1."""
    _, rows, columns = x.shape
    x = padded(x, 8, 8)  # for TMA
    first, later = (1, 1) if max(rows, columns) <= SQUARE * min(rows, columns) else (2, 3)
    for run in (quintics[:first], *itertools.batched(quintics[first:], later)):
        x = _steps(x, run)
    return x[:, :rows, :columns]
