"""An elementwise function of a pytree leaf's arrays, which `multi_tensor` applies to many leaves at once."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

type Leaf = tuple[jax.Array, ...]


class ElementIndex(NamedTuple):
    """Which leaf of the launch some elements belong to, and their flat indices in it, modulo 2^32."""

    leaf: jax.Array
    indices: jax.Array


class RuleResult(NamedTuple):
    """The elements of a leaf's results, and the terms, if any, to be summed over all leaves."""

    arrays: Leaf = ()
    terms: jax.Array | None = None


class ElementwiseRule(abc.ABC):
    """An elementwise function of a leaf's arrays, in `jax.numpy`. Subclasses are frozen dataclasses."""

    name: ClassVar[str]

    @property
    def overwrites(self) -> int:
        """How many of the first results take the place of the first arrays, and so of their memory."""
        return 0

    @abc.abstractmethod
    def __call__(self, place: ElementIndex, tables: Sequence[Any], *arrays: jax.Array) -> RuleResult:
        """`tables` are small vectors, to be read an element at a time. Zeros must give terms of zero."""

    def result_types(self, tables: Sequence[Any], leaf: Sequence[Any]) -> RuleResult:
        """The dtypes of the results, as scalars."""
        place = ElementIndex._make(jax.ShapeDtypeStruct((), dtype) for dtype in (jnp.int32, jnp.uint32))
        tables = [jax.ShapeDtypeStruct(table.shape, table.dtype) for table in tables]
        return jax.eval_shape(
            self.__call__, place, tables, *(jax.ShapeDtypeStruct((), x.dtype) for x in leaf)
        )
