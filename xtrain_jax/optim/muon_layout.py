"""Which matrices a parameter holds, for Muon: how it is cut into them, and put together again."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree
from optax.contrib import MuonDimensionNumbers


@dataclasses.dataclass(frozen=True)
class MuonLayout:
    """optax's `MuonDimensionNumbers`, for a parameter that may hold several matrices side by side.

    Attributes:
      reduction_axis: the axis or axes of the inputs.
      output_axis: those of the outputs. Any other axes count separate matrices.
      widths: the outputs of each matrix, such as those of q, k and v. By default one has them all.

    >>> [x.shape for x in MuonLayout(widths=(4, 2, 2)).split(jnp.ones((3, 8)))]
    [(1, 3, 4), (1, 3, 2), (1, 3, 2)]
    """

    reduction_axis: int | Sequence[int] = 0
    output_axis: int | Sequence[int] = 1
    widths: Sequence[int] = ()

    def __post_init__(self) -> None:
        for name, value in vars(self).items():  # It is a static argument, and so must hash.
            object.__setattr__(self, name, tuple(np.ravel(value).tolist()))

    def _axes(self, ndim: int) -> tuple[list[int], list[int], list[int]]:
        inputs, outputs = (
            (np.ravel(axes) % ndim).tolist() for axes in (self.reduction_axis, self.output_axis)
        )
        return [axis for axis in range(ndim) if axis not in inputs + outputs], inputs, outputs

    def sizes(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The batch, the inputs and all the outputs."""
        return tuple(math.prod(shape[axis] for axis in axes) for axes in self._axes(len(shape)))

    def is_row_major(self, ndim: int) -> bool:
        """Whether `flatten` moves nothing."""
        return [*itertools.chain(*self._axes(ndim))] == [*range(ndim)]

    def check(self, name: str, shape: Sequence[int]) -> None:
        axes, ndim = np.append(self.reduction_axis, self.output_axis), len(shape)
        if ndim < 2 or not all(-ndim <= axis < ndim for axis in axes) or len(set(axes % ndim)) < len(axes):
            raise ValueError(
                f"muon_weight_dimension_numbers must name different axes of {name}, whose shape is {shape}; "
                f"got {self}. Give None to leave it to AdamW."
            )
        if self.widths and (min(self.widths) < 1 or sum(self.widths) != self.sizes(shape)[2]):
            raise ValueError(
                f"widths must be positive and add up to the {self.sizes(shape)[2]} outputs of {name}; "
                f"got {self.widths}."
            )

    @property
    def unit(self) -> int:
        """The most outputs that divide every width, or 0 if there are no `widths`."""
        return math.gcd(*self.widths)

    def cut(self, x: jax.Array, unit: int = 1) -> list[jax.Array]:
        """Each matrix's part of the last axis, which counts the outputs in this `unit`."""
        return jnp.split(x, [end // unit for end in itertools.accumulate(self.widths)][:-1], axis=-1)

    def flatten(self, x: jax.Array) -> jax.Array:
        """The parameter as `[batch, inputs, outputs]`."""
        return x.transpose(*itertools.chain(*self._axes(x.ndim))).reshape(self.sizes(x.shape))

    def split(self, x: jax.Array) -> list[jax.Array]:
        """The matrices, as `[batch, inputs, width]` for each of the `widths`."""
        return self.cut(self.flatten(x))

    def join(self, parts: Sequence[jax.Array], shape: Sequence[int]) -> jax.Array:
        """Undoes `split`. XLA fuses a sum of padded parts with more of what follows than a concatenation."""
        order = list(itertools.chain(*self._axes(len(shape))))
        ends = list(itertools.accumulate(x.shape[-1] for x in parts))
        spare = ((end - x.shape[-1], ends[-1] - end) for x, end in zip(parts, ends, strict=True))
        padded = (jnp.pad(x, [(0, 0), (0, 0), sides]) for x, sides in zip(parts, spare, strict=True))
        return (
            functools.reduce(jnp.add, padded)
            .reshape([shape[axis] for axis in order])
            .transpose(np.argsort(order))
        )


@functools.singledispatch
def default_layouts(params: PyTree) -> PyTree:
    """As in optax, every leaf with two axes is one matrix. A model's class may register its own."""
    return jax.tree.map(lambda p: MuonLayout() if jnp.ndim(p) == 2 else None, params)


def _is_entry(x: Any) -> bool:
    return x is None or isinstance(x, MuonLayout | MuonDimensionNumbers)


def layouts_of(given: Any, params: PyTree) -> tuple[MuonLayout | None, ...]:
    """What `muon_weight_dimension_numbers` says of each leaf. None is for AdamW, as is an empty leaf."""
    given = default_layouts if given is None else given
    if callable(given) and jax.tree.leaves(given, _is_entry) == [given]:  # A callable module is no function.
        given = given(params)
    marks, structure = jax.tree.flatten(given, _is_entry)
    wanted = "muon_weight_dimension_numbers must be a tree of MuonLayout, MuonDimensionNumbers and None"
    if odd := [mark for mark in marks if not _is_entry(mark)]:
        raise TypeError(f"{wanted}; got {odd[0]!r} in it.")
    try:
        subtrees = structure.flatten_up_to(params)
    except ValueError as error:
        raise ValueError(f"{wanted}, shaped like params or a prefix of it. {error}") from None
    each = (mark for mark, subtree in zip(marks, subtrees, strict=True) for _ in jax.tree.leaves(subtree))
    layouts = []
    for mark, (path, param) in zip(each, jax.tree.leaves_with_path(params), strict=True):
        layout = MuonLayout(*mark) if isinstance(mark, MuonDimensionNumbers) else mark
        if layout:
            layout.check(f"params{jax.tree_util.keystr(path)}", jnp.shape(param))
        layouts.append(layout if jnp.size(param) else None)
    return tuple(layouts)
