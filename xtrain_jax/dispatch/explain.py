"""`explain`: which route each op in a function takes, and why."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
from jax.experimental import hijax
from jax.extend import core

from pallas_kernels import target
from xtrain_jax.dispatch import primitive, routing
from xtrain_jax.table import Table


class Entry(NamedTuple):
    """One op at one set of shapes. `calls` counts the places that call it, not the iterations of a loop."""

    op: str
    inputs: str
    route: str
    reason: str
    calls: int


class Finding(NamedTuple):
    """What `accelerate` did at one `source` line: a pattern that it rewrote, or a large op that it left."""

    source: str
    pattern: str
    is_rewritten: bool
    reason: str
    calls: int


@dataclasses.dataclass(frozen=True, repr=False)
class Findings(Table):
    """The `Finding`s, in the program's order."""

    entries: tuple[Finding, ...]

    @classmethod
    def of(cls, findings: Iterable[Finding]) -> "Findings":
        return cls(tuple(x._replace(calls=count) for x, count in collections.Counter(findings).items()))

    def __iter__(self) -> Iterator[Finding]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def cells(self) -> list[tuple[str, ...]]:
        rows = [
            (e.source, e.pattern, str(e.calls), "yes" if e.is_rewritten else "no", e.reason) for e in self
        ]
        return [("source", "pattern", "calls", "rewritten", "why not"), *rows]


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation(Table):
    """The `Entry` of every op, in order of first call. It prints as a table, in a notebook too.

    If the function is accelerated, a table of `findings` comes first.
    """

    entries: tuple[Entry, ...]
    findings: Findings = Findings(())

    def __repr__(self) -> str:
        return f"{self.findings}\n\n" * bool(self.findings) + super().__repr__()

    def _repr_html_(self) -> str:
        return self.findings._repr_html_() * bool(self.findings) + super()._repr_html_()

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def cells(self) -> list[tuple[str, ...]]:
        rows = [(e.op, e.inputs, str(e.calls), e.route, e.reason) for e in self.entries]
        return [("op", "inputs", "calls", "route", "why"), *rows]


def _calls(jaxpr: Any) -> Iterator[primitive.Call]:
    for equation in jaxpr.eqns:
        for value in equation.params.values():
            if isinstance(value, primitive.Call):
                yield value
            elif isinstance(value, hijax.HiPrim):  # `custom_vjp`, for one, may hide calls in its own
                yield from _calls(jax.make_jaxpr(value.expand)(*value.in_avals))
        for inner in core.jaxprs_in_params(equation.params):
            yield from _calls(inner)


class _Listener(list[Finding]):
    """Each is a new part of `jit`'s cache key, so that no cached trace keeps `accelerate` from reporting."""

    __eq__, __hash__ = object.__eq__, object.__hash__  # pyright: ignore[reportAssignmentType]


_listener = jax.make_user_context(None)


@contextlib.contextmanager
def listening() -> Iterator[list[Finding]]:
    with _listener(heard := _Listener()):
        yield heard


def report(findings: Iterable[Finding]) -> None:
    """Hands `findings` to the `explain` that is tracing, if there is one."""
    if _listener.value is not None:
        _listener.value.extend(findings)


def probe(function: Callable[..., Any], *args: Any, request: routing.Request) -> list[primitive.Call]:
    """The calls that `function` itself makes, with the routes that they would take under `request`."""
    with primitive.probing(True), _listener(None), request.replayed():
        return list(_calls(jax.make_jaxpr(function)(*args)))


def explain(function: Callable[..., Any], *args: Any, arch: str | None = None, **kwargs: Any) -> Explanation:
    """Lists every op that `function(*args, **kwargs)` calls: its shapes, the route it takes, and why.

    The function is traced, not run, so `jax.ShapeDtypeStruct`s may stand in for arrays. Arguments that
    are not arrays are passed as they are. To see a backward pass, explain `jax.grad(function)`.

    For a function from `accelerate`, it also lists what was rewritten, and why each other large op was not.

    Args:
      arch: such as `"sm_90"`, to see the routes on that GPU from any machine.
    """
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {i: x for i, x in enumerate(leaves) if hasattr(x, "dtype") and not isinstance(x, type)}

    def call(traced: dict[int, Any]) -> None:
        args, kwargs = tree.unflatten([traced.get(i, leaf) for i, leaf in enumerate(leaves)])
        function(*args, **kwargs)

    gpu = contextlib.nullcontext() if arch is None else target.assume(target.named(arch))
    with primitive.explaining(True), gpu:
        with listening() as heard:
            jaxpr = jax.make_jaxpr(call)(arrays)
        calls = list(_calls(jaxpr))
    counts = collections.Counter(
        (c.route.variant.name, c.op.describe(*c.tree.unflatten(c.in_avals)), c.route.name, c.route.reason)
        for c in calls
    )
    return Explanation(tuple(Entry(*key, calls=count) for key, count in counts.items()), Findings.of(heard))
