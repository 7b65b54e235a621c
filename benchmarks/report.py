"""Turns recorded results into Markdown tables, for the terminal and for docs/performance.md."""

import itertools
import json
import pathlib
from collections.abc import Iterable, Sequence

from benchmarks.case import share_of_copy, speedup
from benchmarks.harness import load_suite

RESULTS = pathlib.Path(__file__).parent / "results"
DOCS = pathlib.Path(__file__).parents[1] / "docs" / "performance.md"
MARKER = "<!-- The rest is written by `python -m benchmarks --docs`. -->"


def to_json(run: dict) -> str:
    """One row to a line, so that two runs diff well."""
    head = json.dumps({key: value for key, value in run.items() if key != "rows"})
    rows = ",\n".join(json.dumps(row, ensure_ascii=False) for row in run["rows"])
    return f'{head[:-1]}, "rows": [\n{rows}\n]}}\n'


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _time(us: float) -> str:
    return f"{us:.1f} µs" if us < 1e3 else f"{us / 1e3:.2f} ms" if us < 1e6 else f"{us / 1e6:.1f} s"


def _row(row: dict, limits: dict) -> list[str]:
    if not row["correct"]:
        return [row["name"], "WRONG" if "us" in row else "FAILED", "", "", ""]
    ours = row["us"]["ours"]
    peers = ", ".join(f"{name} {_time(us)}" for name, us in row["us"].items() if name != "ours")
    peers += "".join(f" ({name} is off by {row['error'][name]:.0%})" for name in row.get("inexact", ()))
    rates = [f"{row['flops'] / ours / 1e6:.0f} TFLOP/s"] * bool(row["flops"])
    rates += [f"{share_of_copy(row, limits):.0%} of copy"] * bool(row["bytes"])
    return [row["name"], _time(ours), ", ".join(rates), peers, f"{speedup(row):.2f}×" if peers else ""]


def tables(run: dict) -> str:
    sections = []
    for group, rows in itertools.groupby(run["rows"], lambda row: row["group"]):
        body = table(
            ["Case", "Ours", "Rate", "Peers", "Speed-up"], (_row(row, run["limits"]) for row in rows)
        )
        sections.append(f"### {group}\n\n{body}")
    further = getattr(load_suite(run["suite"]), "further_table", None)
    return "\n\n".join(sections + ([further(run["rows"])] if further else []))


def targets(runs: Sequence[dict]) -> str:
    def judged(run: dict) -> Iterable[list[str]]:
        complete = all(row["correct"] for row in run["rows"])
        for claim, goal, figure in getattr(load_suite(run["suite"]), "TARGETS", ()):
            measured = figure(run["rows"], run["limits"]) if complete else float("nan")
            yield [claim, f"{goal:g}", f"{measured:.3f}", "met" if measured >= goal else "**missed**"]

    return table(["Target", "At least", "Measured", ""], (row for run in runs for row in judged(run)))


def _card_section(runs: Sequence[dict]) -> str:
    def each(values: Iterable[object]) -> str:
        return " and ".join(sorted(set(map(str, values))))

    setting = (
        f"Measured on {each(run['date'] for run in runs)} with JAX {each(run['jax'] for run in runs)}, "
        f"optax {each(run['optax'] for run in runs)} and driver {each(run['driver'] for run in runs)}. "
        f"A copy ran at {each(f'{run["limits"]["copy_tb_s"]:.2f}' for run in runs)} TB/s."
    )
    return "\n\n".join([f"## {runs[0]['card']}", setting, targets(runs), *map(tables, runs)])


def docs() -> str:
    """The page as it should stand: its own text down to the marker, then every recorded result."""
    text = DOCS.read_text(encoding="utf-8").split(MARKER)[0]
    cards = [sorted(folder.glob("*.json")) for folder in sorted(RESULTS.iterdir())]
    sections = [
        _card_section([json.loads(file.read_text(encoding="utf-8")) for file in files]) for files in cards
    ]
    return text + "\n\n".join([MARKER, *sections]) + "\n"


def write_docs() -> None:
    DOCS.write_text(docs(), encoding="utf-8")
