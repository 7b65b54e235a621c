"""The protocol of everything that may stand for a matrix `[in, out]`, or for a stack of them.

A plain array follows it through the functions here, and every other form by subclassing `Matrix`.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.typing import DTypeLike

from xtrain_jax.dispatch import op


class Matrix:
    """A pytree that stands for a matrix. Ops take it whole, as one argument.

    By default it behaves as the matrix that it wraps, which is its first child.
    """

    @property
    def _wrapped(self) -> Any:
        return jax.tree.leaves(self, lambda x: x is not self and is_weight(x))[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return self._wrapped.shape

    def dense(self, dtype: DTypeLike) -> jax.Array:
        """The matrix as a plain array."""
        return dense(self._wrapped, dtype)

    def applied_to(self, x: jax.Array, matmul: Callable[..., jax.Array]) -> jax.Array:
        """`x @ self`, from calls of `xt.matmul`."""
        return matmul(x, self._wrapped)

    def operand(self) -> Any:
        """What a kernel is given for it."""
        raise NotImplementedError(type(self).__name__)

    def describe(self) -> str:
        return op.describe(self._wrapped)


@dataclasses.dataclass(frozen=True)
class LowRankSum(Matrix):
    """What the fused layers know of a matrix with LoRA factors: `base + scale · a @ b`."""

    base: Any
    a: Any
    b: Any
    scale: float = jax.tree.static(default=1.0)


type Weight = jax.Array | Matrix


def is_weight(node: Any) -> bool:
    """For `is_leaf`, so that a walk over the params meets each matrix whole."""
    return isinstance(node, Matrix)


def dense(w: Weight, dtype: DTypeLike) -> jax.Array:
    return w.dense(dtype) if isinstance(w, Matrix) else w.astype(dtype)


def operand(w: Any) -> Any:
    return w.operand() if isinstance(w, Matrix) else w


def axes(w: Any, *names: Hashable) -> list[op.Axes]:
    """For a `ShardingRule`. Only a plain matrix can be split along its last two axes."""
    if not isinstance(w, Matrix):
        return [names]
    return [(*names[:-2], *[None] * (leaf.ndim - len(names[:-2]))) for leaf in jax.tree.leaves(w)]
