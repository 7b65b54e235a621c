"""What `check_grad` found."""

import dataclasses
import html
import math

from xtrain_jax.table import Table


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


COLUMNS = ("worst entry", "numeric", "analytic", "rel. error", "verdict")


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
