"""Checks reverse-mode gradients against central differences, and reports the worst entries."""

import dataclasses
import html
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from xtrain_jax.table import Table
from xtrain_jax.testing.differences import Differences, Probe, Slopes, every_entry
from xtrain_jax.testing.subject import Subject, Weights, coefficients

MAX_ENTRIES = 2048  # to check one by one
DIRECTIONS = 4
MARGIN = 4  # on the estimated error of a difference, which is itself a single noisy sample
COLUMNS = ("worst entry", "numeric", "analytic", "rel. error", "verdict")


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The entry of one array at which reverse mode and central differences agree least.

    Attributes:
      argument: the parameter's name, with the path to the array if it is a pytree.
      index: None where the values are derivatives along a random direction.
      error: `|analytic − numeric| / max(|numeric|, atol / rtol)`, and infinite if either is not finite.
      noisy: whether it failed by no more than the differences themselves may be off.
    """

    argument: str
    dtype: str
    shape: tuple[int, ...]
    index: tuple[int, ...] | None
    numeric: float
    analytic: float
    error: float
    passed: bool
    noisy: bool

    @property
    def place(self) -> str:
        if self.index is None:
            return f"{self.argument} along a random direction"
        return self.argument + (str(list(self.index)) if self.index else "")

    def cells(self) -> tuple[str, ...]:
        verdict = "ok" if self.passed else "FAILED"
        return self.place, f"{self.numeric:.8g}", f"{self.analytic:.8g}", f"{self.error:.1e}", verdict


@dataclasses.dataclass(frozen=True, repr=False)
class GradReport(Table):
    """A `Comparison` for each float array among the arguments. It is true if it passed."""

    arrays: tuple[Comparison, ...]

    @property
    def worst(self) -> Comparison:
        return max(self.arrays, key=lambda array: (not array.passed, array.error))

    @property
    def passed(self) -> bool:
        return self.worst.passed

    @property
    def max_error(self) -> float:
        """The largest relative error."""
        return max(array.error for array in self.arrays)

    def __bool__(self) -> bool:
        return self.passed

    def require(self) -> None:
        """Raises an `AssertionError` that shows the report, unless it passed."""
        __tracebackhide__ = True  # pytest then points at the caller
        if not self.passed:
            raise AssertionError(repr(self))

    def summary(self) -> str:
        worst = self.worst
        if self.passed:
            return (
                f"Gradient check passed: the largest relative error is {worst.error:.1e}, at {worst.place}."
            )
        if not (math.isfinite(worst.numeric) and math.isfinite(worst.analytic)):
            return f"Gradient check FAILED: the gradient is not finite at {worst.place}."
        hint = " The differences are too noisy to tell: try float64, or smaller inputs." * worst.noisy
        return f"Gradient check FAILED: the relative error is {worst.error:.1e} at {worst.place}.{hint}"

    def cells(self) -> list[tuple[str, ...]]:
        return [("input", *COLUMNS), *((f"{a.dtype}{list(a.shape)}", *a.cells()) for a in self.arrays)]

    def __repr__(self) -> str:
        return f"{self.summary()}\n{super().__repr__()}"

    def _repr_html_(self) -> str:
        return f"<p>{html.escape(self.summary())}</p>{super()._repr_html_()}"


@dataclasses.dataclass(frozen=True)
class GradOptions:
    """The keyword arguments of `check_grad`."""

    eps: float | None = None
    rtol: float | None = None
    atol: float | None = None
    weights: Weights = None
    directions: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name, minimum in (("rtol", 0), ("atol", 0), ("directions", 1)):
            if (value := getattr(self, name)) is not None and not value >= minimum:
                raise ValueError(f"{name} must be at least {minimum}, or None for the default; got {value}.")


@dataclasses.dataclass(frozen=True)
class _GradComparer:
    subject: Subject
    differences: Differences
    gradients: Sequence[np.ndarray]
    rtol: float | None
    atol: float | None

    def _analytic(self, probes: Sequence[Probe]) -> np.ndarray:
        return np.array([probe.of(self.gradients) @ probe.direction for probe in probes])

    def _atol(self, slopes: Slopes, rtol: float) -> np.ndarray | float:
        """Enough for small entries beside large ones, and for noise, but capped so that errors still show."""
        if self.atol is not None:
            return self.atol
        largest = np.abs(slopes.values).max(where=np.isfinite(slopes.values), initial=0)
        cap = max(min(20 * rtol, 0.2) * largest, rtol)
        return np.fmax(rtol * largest / 10, np.minimum(MARGIN * slopes.uncertainty, cap))

    def worst(self, probes: Sequence[Probe], slopes: Slopes) -> tuple[Probe, Comparison]:
        """The worst of some probes of one input."""
        rtol = self.differences.defaults(probes[0]).rtol if self.rtol is None else self.rtol
        numeric, analytic, atol = slopes.values, self._analytic(probes), self._atol(slopes, rtol)
        gap = np.abs(analytic - numeric)
        passed = np.isfinite(gap) & (gap <= np.maximum(atol, rtol * np.abs(numeric)))
        error = np.where(gap == 0, 0, gap / np.maximum(np.abs(numeric), atol / rtol if rtol else 0))
        error[~np.isfinite(gap)] = np.inf

        i = np.lexsort((error, ~passed))[-1]
        probe, x = probes[i], self.subject.inputs[probes[i].input]
        return probe, Comparison(
            argument=self.subject.names[probe.input],
            dtype=x.dtype.name,
            shape=x.shape,
            index=tuple(map(int, np.unravel_index(probe.start, x.shape))) if probe.is_entry else None,
            numeric=float(numeric[i]),
            analytic=float(analytic[i]),
            error=float(error[i]),
            passed=bool(passed[i]),
            noisy=bool(not passed[i] and gap[i] <= MARGIN * slopes.uncertainty[i]),
        )

    def bisect(self, probe: Probe) -> Comparison:
        """The entry reached by halving a failed direction again and again, into the worse half."""
        while (half := len(probe.direction) // 2) > 0:
            halves = [
                Probe(probe.input, probe.start, probe.direction[:half]),
                Probe(probe.input, probe.start + half, probe.direction[half:]),
            ]
            probe = halves[np.argmax(np.abs(self._analytic(halves) - self.differences.along(halves).values))]
        entry = [probe._replace(direction=np.ones(1))]
        return self.worst(entry, self.differences.along(entry))[1]

    @np.errstate(all="ignore")
    def report(self, probes: Sequence[Probe]) -> GradReport:
        slopes, found = np.array(self.differences.along(probes)), {}
        for _, group in itertools.groupby(range(len(probes)), lambda i: probes[i].input):
            own = list(group)
            probe, comparison = self.worst([probes[i] for i in own], Slopes(*slopes[:, own]))
            found[comparison] = probe

        report = GradReport(tuple(found))
        if not report.passed and report.worst.index is None:
            entry = self.bisect(found[report.worst])
            if not entry.passed:
                return GradReport(tuple(entry if array is report.worst else array for array in found))
        return report


def _probes(subject: Subject, directions: int | None, rng: np.random.Generator) -> list[Probe]:
    if directions is None and sum(x.size for x in subject.inputs) <= MAX_ENTRIES:
        return every_entry(subject)
    return [
        Probe(i, 0, coefficients(rng, x.size))
        for i, x in enumerate(subject.inputs)
        for _ in range(min(directions or DIRECTIONS, x.size))
    ]


def compare(subject: Subject, options: GradOptions) -> GradReport:
    rng = np.random.default_rng(options.seed)
    with subject.in_its_precision():
        weights = subject.output_weights(options.weights, rng)
        differences = Differences(subject, weights, options.eps)
        # Scaled and scaled back, exactly, or a scalar's backward pass could ignore its cotangent unseen.
        scaled = subject.pull_back(subject.inputs, [jnp.asarray(-2 * w, w.dtype) for w in weights])
        gradients = [np.asarray(gradient, np.float64) / -2 for gradient in scaled]
        comparer = _GradComparer(subject, differences, gradients, options.rtol, options.atol)
        return comparer.report(_probes(subject, options.directions, rng))


def check_grad(
    function: Callable[..., Any],
    *args: Any,
    eps: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    weights: Weights = None,
    directions: int | None = None,
    seed: int = 0,
) -> GradReport:
    """Compares the reverse-mode gradient of `function(*args)` with central differences.

    Arguments and results may be pytrees. Every float leaf is checked, and the other leaves are held fixed.
    An entry passes if `|analytic − numeric| ≤ max(rtol·|numeric|, atol)`, which NaN and infinity never do.
    NumPy float64 inputs are checked in float64, even with `jax_enable_x64` off.

    >>> check_grad(lambda x, y: x @ jnp.tanh(y), np.ones((2, 3)), np.ones(3)).passed
    True

    Args:
      eps: the step. By default, several are tried for each entry, and the steadiest slope is kept.
      rtol: by default 1e-6 in float64, 5e-3 in float32, 4e-2 in float16 and 1e-1 in bfloat16.
      atol: by default, follows the array's largest gradient and the noise in its differences.
      weights: the results are weighted slot by slot and summed. Give arrays like the results, or a function
        from a shape to one. By default they are random, or 1 for a lone scalar.
      directions: checks each array along this many random directions. By default every entry is checked
        if there are at most 2048 in all, and otherwise 4 directions.
      seed: of the random weights and directions.
    """
    return compare(Subject(function, args), GradOptions(eps, rtol, atol, weights, directions, seed))


def assert_grad(function: Callable[..., Any], *args: Any, **options: Any) -> None:
    """`check_grad`, raising an `AssertionError` that shows the report unless it passes."""
    __tracebackhide__ = True  # pytest then points at the caller
    check_grad(function, *args, **options).require()
