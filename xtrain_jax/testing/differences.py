"""Central differences, with an estimate of their own error."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from xtrain_jax.testing.subject import Subject, Weights


class DtypeDefaults(NamedTuple):
    step: float  # the first and longest, for inputs of magnitude 1 or less
    rtol: float


DEFAULTS = {
    "bfloat16": DtypeDefaults(2**-2, 1e-1),
    "float16": DtypeDefaults(2**-3, 4e-2),
    "float32": DtypeDefaults(2**-6, 5e-3),
    "float64": DtypeDefaults(2**-14, 1e-6),
}
MAX_STEPS = 6  # each a quarter of the last
BATCH_ELEMENTS = 2**23  # of inputs and outputs, in one call of the device


class Probe(NamedTuple):
    """A direction that moves the flat entries of one input from `start` on."""

    input: int
    start: int
    direction: np.ndarray

    @property
    def is_entry(self) -> bool:
        return len(self.direction) == 1 and self.direction[0] == 1

    def of(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        return arrays[self.input].reshape(-1)[self.start : self.start + len(self.direction)]


class Slopes(NamedTuple):
    """The derivative along each probe, and about how far it may be from the truth."""

    values: np.ndarray
    uncertainty: np.ndarray


def every_entry(subject: Subject) -> list[Probe]:
    return [Probe(i, entry, np.ones(1)) for i, x in enumerate(subject.inputs) for entry in range(x.size)]


def _rows(batches: Sequence[Any]) -> np.ndarray:
    """Arrays that share a first axis, as one float64 matrix."""
    return np.concatenate([np.asarray(x, np.float64).reshape(len(x), -1) for x in batches], axis=1)


def _pooled(errors: np.ndarray, probes: Sequence[Probe]) -> np.ndarray:
    """An input's random directions all get their largest error estimate, since one's may be small by luck."""
    groups = np.array([i if probe.is_entry else len(probes) + probe.input for i, probe in enumerate(probes)])
    largest = np.zeros(groups.max() + 1)
    np.maximum.at(largest, groups, errors)
    return largest[groups]


def _coarsest(*arrays: np.ndarray) -> np.dtype:
    dtype = max((x.dtype for x in arrays), key=lambda dtype: float(jnp.finfo(dtype).eps))
    if dtype.name not in DEFAULTS:
        raise TypeError(f"Differences need one of {', '.join(DEFAULTS)}; got {dtype}. Cast it.")
    return dtype


class Differences:
    """Central differences of `sum(weights · subject(inputs))`."""

    def __init__(self, subject: Subject, weights: Sequence[np.ndarray], eps: float | None) -> None:
        if eps is not None and not 0 < eps < math.inf:
            raise ValueError(f"eps must be positive and finite, or None to have it chosen; got {eps}.")
        self.inputs, self.on_each, self.eps = subject.inputs, subject.on_each, eps
        self.weights = _rows([w[None] for w in weights])[0]
        self.dtypes = [_coarsest(x, *weights) for x in self.inputs]
        if eps is None and all(x.dtype == np.float64 for x in self.inputs) and self.dtypes[0] != np.float64:
            raise TypeError(
                f"The inputs are float64, but the function returns {self.dtypes[0]}, so this would be no "
                f"float64 check. Keep float64 throughout, pass {self.dtypes[0]} inputs, or choose eps."
            )

    def defaults(self, probe: Probe) -> DtypeDefaults:
        return DEFAULTS[self.dtypes[probe.input].name]

    def _batch(self, probes: Sequence[Probe], steps: np.ndarray) -> Slopes:
        moved = [np.repeat(x.reshape(1, -1), 2 * len(probes), axis=0) for x in self.inputs]
        spans = np.empty(len(probes))
        for i, (probe, step) in enumerate(zip(probes, steps, strict=True)):
            centre, direction = probe.of(self.inputs).astype(np.float64), probe.direction
            ends = moved[probe.input][2 * i : 2 * i + 2, probe.start : probe.start + len(direction)]
            ends[:] = centre + step * direction, centre - step * direction
            # How far the input really moves, once it is rounded to its dtype.
            spans[i] = np.subtract(*ends.astype(np.float64)) @ direction / (direction @ direction)

        batch = [rows.reshape(len(rows), *x.shape) for rows, x in zip(moved, self.inputs, strict=True)]
        terms = _rows(self.on_each(batch)) * self.weights
        # Entry by entry, so that the outputs that do not move add no rounding error.
        changes, squares = terms[::2] - terms[1::2], terms[::2] ** 2
        rounded = np.sqrt(squares.sum(1, where=changes != 0) + squares.max(1))
        ulps = np.array([float(jnp.finfo(self.dtypes[probe.input]).eps) for probe in probes])
        return Slopes(changes.sum(1) / spans, ulps * rounded / spans)

    def _at(self, probes: Sequence[Probe], steps: np.ndarray) -> Slopes:
        size = max(1, BATCH_ELEMENTS // (2 * (sum(x.size for x in self.inputs) + self.weights.size)))
        batches = (self._batch(probes[i : i + size], steps[i : i + size]) for i in range(0, len(steps), size))
        return Slopes(*map(np.concatenate, zip(*batches, strict=True)))

    def _first_step(self, probe: Probe) -> float:
        magnitude = np.sqrt(np.mean(probe.of(self.inputs).astype(np.float64) ** 2))
        return self.defaults(probe).step * 2 ** np.floor(np.log2(max(1, magnitude)))

    @np.errstate(all="ignore")  # NaN is a result here, and the caller reports it.
    def along(self, probes: Sequence[Probe]) -> Slopes:
        """With no `eps`, each probe keeps the step at which its slope differs least from the next one's.

        That steps inside a kink or a pole that lies near the input, and stops before rounding takes over.
        """
        if self.eps is not None:
            return self._at(probes, np.full(len(probes), self.eps))
        steps = np.array([self._first_step(probe) for probe in probes])
        rtols = np.array([self.defaults(probe).rtol for probe in probes])
        coarse = self._at(probes, steps)
        best = Slopes(coarse.values, np.full(len(probes), np.inf))
        for level in range(1, MAX_STEPS):
            fine = self._at(probes, steps / 4**level)
            error = _pooled(coarse.uncertainty + np.abs(coarse.values - fine.values), probes)
            best = Slopes(*np.where(error < best.uncertainty, (coarse.values, error), best))
            if np.all(best.uncertainty <= np.maximum(2 * fine.uncertainty, rtols / 10 * np.abs(best.values))):
                break
            coarse = fine
        return best


def numeric_grad(
    function: Callable[..., Any], *args: Any, eps: float | None = None, weights: Weights = None, seed: int = 0
) -> Any:
    """The gradient of `function(*args)` by central differences, in every float leaf of every argument.

    Returns float64 NumPy arrays in the structure of the one argument, or a tuple if there are several,
    with None for each leaf that is no float. `eps`, `weights` and `seed` are as in `check_grad`, and with
    a scalar result this is `jax.grad`. The cost is at least two evaluations for each entry.

    >>> print(numeric_grad(lambda x: (x**3).sum(), np.array([1.0, 2.0])).round(6))
    [ 3. 12.]
    """
    subject = Subject(function, args)
    with subject.in_its_precision():
        weights = subject.output_weights(weights, np.random.default_rng(seed))
        slopes = Differences(subject, weights, eps).along(every_entry(subject)).values
    parts = np.split(slopes, np.cumsum([x.size for x in subject.inputs])[:-1])
    gradients = subject.arguments([x.reshape(y.shape) for x, y in zip(parts, subject.inputs, strict=True)])
    return gradients[0] if len(args) == 1 else gradients
