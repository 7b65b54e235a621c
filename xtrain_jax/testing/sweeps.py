"""`check_grad` of one function over shapes and dtypes."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from xtrain_jax.dispatch import routing
from xtrain_jax.table import Table
from xtrain_jax.testing.gradients import COLUMNS, GradOptions, GradReport, compare
from xtrain_jax.testing.subject import Subject

type Shape = tuple[int, ...]
type Inputs = Callable[[np.random.Generator, Shape], Any]


@dataclasses.dataclass(frozen=True, repr=False)
class SweepCase:
    """The function at one dtype and one shape for each argument."""

    function: Callable[..., Any]
    shapes: tuple[Shape, ...]
    dtype: np.dtype
    inputs: Inputs
    options: GradOptions
    setting: routing.Setting

    @functools.cached_property
    def _subject(self) -> Subject:
        rng = np.random.default_rng(self.options.seed)
        args = [np.asarray(self.inputs(rng, shape), self.dtype) for shape in self.shapes]
        return Subject(self.function, args)

    def check_grad(self, **options: Any) -> GradReport:
        """The report, with `options` in the place of the sweep's. A second check compiles nothing."""
        with contextlib.nullcontext() if self.setting == "auto" else routing.implementation(self.setting):
            return compare(self._subject, dataclasses.replace(self.options, **options))

    def assert_grad(self, **options: Any) -> None:
        self.check_grad(**options).require()

    @property
    def passed(self) -> bool:
        return self.check_grad().passed

    def __bool__(self) -> bool:
        return self.passed

    @property
    def __name__(self) -> str:
        """What pytest calls the case."""
        return "-".join([self.dtype.name, *("x".join(map(str, shape)) or "scalar" for shape in self.shapes)])

    def __repr__(self) -> str:
        return f"SweepCase({self.__name__})"


@dataclasses.dataclass(frozen=True, repr=False)
class Sweep(Table, Sequence[SweepCase]):
    """A sequence of cases, which are run when the sweep is first shown or asked whether it passed."""

    cases: tuple[SweepCase, ...]

    def __getitem__(self, index: Any) -> Any:
        return self.cases[index]

    def __len__(self) -> int:
        return len(self.cases)

    @functools.cached_property
    def reports(self) -> tuple[GradReport, ...]:
        return tuple(case.check_grad() for case in self.cases)

    @property
    def passed(self) -> bool:
        return all(self.reports)

    def __bool__(self) -> bool:
        return self.passed

    def cells(self) -> list[tuple[str, ...]]:
        rows = (
            (", ".join(str(list(shape)) for shape in case.shapes), case.dtype.name, *report.worst.cells())
            for case, report in zip(self.cases, self.reports, strict=True)
        )
        return [("shapes", "dtype", *COLUMNS), *rows]


def _one_for_each_argument(entry: Any) -> tuple[Shape, ...]:
    def is_shape(x: Any) -> bool:
        return isinstance(x, Sequence) and all(isinstance(size, int | np.integer) for size in x)

    shapes = [entry] if is_shape(entry) else entry
    if not (isinstance(shapes, Sequence) and all(map(is_shape, shapes))):
        raise TypeError(
            "Each entry of shapes must be a shape, such as (2, 3), or one for each argument, such as "
            f"[(2, 3), (3,)]; got {entry!r}."
        )
    return tuple(tuple(map(int, shape)) for shape in shapes)


def sweep(
    function: Callable[..., Any],
    shapes: Iterable[Sequence[int] | Sequence[Sequence[int]]],
    dtypes: Iterable[DTypeLike] = ("float32", "float64"),
    *,
    inputs: Inputs = lambda rng, shape: rng.standard_normal(shape),
    **options: Any,
) -> Sweep:
    """`check_grad` of `function` at every shape in every dtype, as a table or as pytest parameters.

    >>> sweep(jnp.matmul, [[(2, 3), (3, 4)], [(5,), (5,)]]).passed
    True

    Nothing runs until it is asked for, so a sweep costs nothing while pytest collects it:

        @pytest.mark.parametrize("case", sweep(my_op, [(4,), (7, 128)]))
        def test_gradient(case):
            case.assert_grad()

    A sweep that is made inside `xt.implementation(...)` keeps that setting.

    Args:
      shapes: each entry is the shape of the one argument, or a list with a shape for each argument.
      inputs: makes an argument from a seeded NumPy generator and a shape. By default, standard normal.
      options: passed to `check_grad`.
    """
    dtypes = [jnp.dtype(dtype) for dtype in dtypes]
    setting = routing.current_request().setting
    cases = tuple(
        SweepCase(function, _one_for_each_argument(entry), dtype, inputs, GradOptions(**options), setting)
        for entry in shapes
        for dtype in dtypes
    )
    if not cases:
        raise ValueError("shapes and dtypes must each have an entry, or the sweep would check nothing.")
    return Sweep(cases)
