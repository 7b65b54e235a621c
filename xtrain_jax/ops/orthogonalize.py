"""Orthogonalising matrices by the Newton-Schulz iteration, as Muon does."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from pallas_kernels.formulas.dtypes import accumulation_dtype
from pallas_kernels.gemm.dense.newton_schulz import Quintic, newton_schulz
from pallas_kernels.target import Target
from xtrain_jax.dispatch.checks import check_scalar, constant, float_dtype, not_hopper, too_old
from xtrain_jax.dispatch.op import Args, Arrays, Op, ShardingRule
from xtrain_jax.dispatch.primitive import apply
from xtrain_jax.ops.matmul import times_transposed

type Preconditioning = Literal["frobenius", "spectral", "aol", "schatten"]
type Quintics = str | Sequence[float] | Sequence[Sequence[float]]

STANDARD = (3.4445, -4.7750, 2.0315)
DION = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)
# Amsel et al., "The Polar Express" (2025): the best quintic for each step, from singular values of 0.001 on.
POLAR_EXPRESS = (
    (8.287212, -23.595887, 17.300387),
    (4.107059, -2.947850, 0.544843),
    (3.948691, -2.908902, 0.551819),
    (3.318420, -2.488488, 0.510049),
    (2.300652, -1.668904, 0.418807),
    (1.891301, -1.267996, 0.376804),
    (1.875001, -1.250002, 0.375000),
)
CONVERGENT = (1.875, -1.25, 0.375)  # their limit
# Each of those diverges just past the largest value that it expects, so its argument is divided by this.
SAFETY = 1.05
MIN_GRAM = 1e-8  # what optax takes for `eps` under the two preconditionings that measure x·xᵀ
MIN_KERNEL_SIZE = 2**16


def quintics_from(ns_coeffs: Quintics, ns_steps: int) -> tuple[Quintic, ...]:
    """The coefficients of each step."""
    if not isinstance(ns_steps, int | np.integer) or ns_steps < 1:
        raise ValueError(f"ns_steps must be a Python integer of at least 1; got {ns_steps!r}.")
    if isinstance(ns_coeffs, str):
        safe = [(a / SAFETY, b / SAFETY**3, c / SAFETY**5) for a, b, c in POLAR_EXPRESS]
        presets = dict(
            standard=STANDARD, dion=DION, polar_express=(safe + [CONVERGENT] * ns_steps)[:ns_steps]
        )
        if ns_coeffs not in presets:
            raise ValueError(f"ns_coeffs must be numbers or one of {', '.join(presets)}; got {ns_coeffs!r}.")
        ns_coeffs = presets[ns_coeffs]
    table = np.array(ns_coeffs, float)
    if table.ndim not in (1, 2) or table.shape[-1] != 3 or not table.size:
        raise ValueError(f"ns_coeffs must have shape (3,) or (steps, 3); got {table.shape}.")
    if table.ndim == 2 and len(table) > ns_steps:
        raise ValueError(
            f"ns_coeffs has {len(table)} steps, but ns_steps is {ns_steps}. Give the same number."
        )
    return tuple(map(tuple, (table if table.ndim == 2 else np.tile(table, (ns_steps, 1))).tolist()))


def check_preconditioning(preconditioning: str) -> None:
    if preconditioning not in (names := get_args(Preconditioning.__value__)):
        raise ValueError(f"preconditioning must be one of {', '.join(names)}; got {preconditioning!r}.")


def _shrink(x: jax.Array) -> float:
    return 2.0 ** (-5 * jnp.finfo(x.dtype).maxexp // 8)


def row_squares(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each row's sum of squares, and the same of a shrunk `x`, in case that overflows. It takes one pass."""
    return jnp.sum(x * x, -1), jnp.sum(jnp.square(x * _shrink(x)), -1)


def frobenius(plain: jax.Array, shrunk: jax.Array) -> jax.Array:
    """Each matrix's norm as `[..., 1, 1]`, from its `row_squares`. At zero the derivative is 0."""
    plain, shrunk = (x.sum(-1)[..., None, None] for x in (plain, shrunk))
    total = jnp.where(fits := plain < jnp.inf, plain, shrunk)
    root = jnp.where(total == 0, 0, jnp.sqrt(jnp.where(total == 0, 1, total)))
    return jnp.where(fits, root, root / _shrink(root))


def reciprocal(norm: jax.Array, eps: ArrayLike) -> jax.Array:
    """`1 / (norm + eps)`, where `eps` is at least what squares that underflow could have added."""
    return 1 / (norm + jnp.maximum(eps, float(jnp.finfo(norm.dtype).tiny) ** (1 / 3)).astype(norm.dtype))


def normalized(x: jax.Array, preconditioning: Preconditioning, eps: ArrayLike) -> jax.Array:
    """`x` in at least float32, scaled so that no singular value is over 1."""
    x = x.astype(accumulation_dtype(x.dtype))
    if preconditioning == "frobenius":
        return x * reciprocal(frobenius(*row_squares(x)), eps)
    if preconditioning == "spectral":
        return x * reciprocal(jnp.linalg.matrix_norm(x, ord=2, keepdims=True), eps)
    if x.shape[-2] > x.shape[-1]:
        return normalized(x.mT, preconditioning, eps).mT
    norm = frobenius(*row_squares(x)) + MIN_GRAM  # only to keep the products in range
    x = x / norm
    gram = x @ x.mT
    bound = abs(gram).sum(-1, keepdims=True) if preconditioning == "aol" else frobenius(*row_squares(gram))
    return x * lax.rsqrt(jnp.maximum(bound, jnp.maximum(MIN_GRAM / norm / norm, MIN_GRAM**2)))


@dataclasses.dataclass(frozen=True)
class Orthogonalize(Op):
    """The iteration on `[..., rows, columns]`. With no `preconditioning`, that is `normalized` already."""

    name = "orthogonalize"
    quintics: tuple[Quintic, ...]
    preconditioning: Preconditioning | None = None
    eps: float = 0.0

    def _start(self, x: jax.Array) -> jax.Array:
        return normalized(x, self.preconditioning, self.eps) if self.preconditioning and x.size else x

    def reference(self, x: jax.Array) -> Arrays:
        is_tall = x.shape[-2] > x.shape[-1]
        y = self._start(x).astype(accumulation_dtype(x.dtype))
        y = y.mT if is_tall else y
        precision = "highest" if x.dtype.itemsize > 2 else None
        dot = functools.partial(jnp.matmul, precision=precision)
        for a, b, c in self.quintics:
            gram = times_transposed(y, y, precision=precision)
            y = a * y + dot(b * gram + c * dot(gram, gram), y)
        return ((y.mT if is_tall else y).astype(x.dtype),)

    def variants(self, target: Target) -> Sequence[Op]:
        return (self,) if target.is_hopper else (self, CublasOrthogonalize(**vars(self)))

    def unsupported_reason(self, target: Target, x: Any) -> str | None:
        reason = not_hopper(target) if self.provider == "pallas" else too_old(target)
        return reason or (f"it takes 16 bits, not {x.dtype}" if x.dtype.itemsize > 2 else None)

    def slower_reason(self, x: Any) -> str | None:
        return "the matrices are small" if x.size < MIN_KERNEL_SIZE else None

    def kernel(self, x: jax.Array) -> Arrays:
        start = self._start(x).astype(jnp.float16).reshape(-1, *x.shape[-2:])
        return (newton_schulz(start, self.quintics).astype(x.dtype),)

    def sharding_rule(self, x: Any) -> ShardingRule:
        axes = (*range(x.ndim - 2), None, None)
        return ShardingRule([axes], [axes])

    def batch(self, args: Args, mapped: Sequence[bool]) -> Args:
        return apply(self, *args)


class CublasOrthogonalize(Orthogonalize):
    """The same Gram form in float16, on cuBLAS's GEMMs."""

    provider = "cublas"


@functools.partial(jax.jit, static_argnums=0)
def _orthogonalize(op: Orthogonalize, x: jax.Array) -> jax.Array:
    return apply(op, x)[0]


def orthogonalize(
    x: Float[Array, "*batch rows columns"],
    *,
    ns_coeffs: Quintics = "standard",
    ns_steps: int = 5,
    preconditioning: Preconditioning = "frobenius",
    eps: float = 1e-8,
) -> Float[Array, "*batch rows columns"]:
    """Each matrix with its singular values moved towards 1 and its singular vectors kept, as in Muon.

        X ← x / (‖x‖ + eps),  and then at each step  X ← a·X + b·(X·Xᵀ)·X + c·(X·Xᵀ)²·X

    The default steps are quick and do not converge: they leave most singular values between 0.7 and 1.2.
    The kernels take bfloat16 and float16, and multiply in float16 with float32 sums. XLA takes wider dtypes
    and gives the derivatives, in at least float32. The result has the dtype of `x`.

    Args:
      x: matrices along the last two axes. Each is worked on whole, on one device.
      ns_coeffs: `(a, b, c)`, a sequence of one such for each step, or the name of a preset: `"standard"`,
        `"dion"`, or `"polar_express"`, which converges.
      ns_steps: how many steps to take, unless `ns_coeffs` lists fewer.
      preconditioning: the norm: `"frobenius"`, `"spectral"`, `"schatten"` (Schatten-4), or `"aol"`, which
        scales each row by itself. They mean what they do in `optax.contrib.muon`.
      eps: added to the Frobenius or spectral norm. In float32 it is at least 2e-13.

    >>> x = jnp.array([[3.0, 0.0], [0.0, -0.5]])
    >>> orthogonalize(x, ns_coeffs="polar_express", ns_steps=8).round(2).diagonal().tolist()
    [1.0, -1.0]
    """
    x = jnp.asarray(x)
    float_dtype("orthogonalize", x=x)
    if x.ndim < 2:
        raise ValueError(f"orthogonalize: x must be [..., rows, columns]; got shape {x.shape}.")
    check_preconditioning(preconditioning)
    check_scalar("eps", eps, low=0)
    op = Orthogonalize(quintics_from(ns_coeffs, ns_steps), preconditioning, constant("eps", eps))
    return _orthogonalize(op, x)
