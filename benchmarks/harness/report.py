"""Turns recorded results into Markdown tables, for the terminal and for docs/performance.md."""

import json
import math
import pathlib
from collections.abc import Iterable, Sequence

from benchmarks.harness import chart
from benchmarks.harness.case import share_of_copy, speedup
from benchmarks.harness.run import load_suite

RESULTS = pathlib.Path(__file__).parents[1] / "results"
DOCS = pathlib.Path(__file__).parents[2] / "docs" / "performance.md"
CHART, CHARTED_CARD = DOCS.with_name("speed.svg"), "nvidia-h200"
MARKER = "<!-- The rest is written by `python -m benchmarks --docs`. -->"
NOT_MEASURED = "not measured"


def to_json(run: dict) -> str:
    """One row to a line, so that two runs diff well."""
    head = json.dumps({key: value for key, value in run.items() if key != "rows"})
    rows = ",\n".join(json.dumps(row, ensure_ascii=False) for row in run["rows"])
    return f'{head[:-1]}, "rows": [\n{rows}\n]}}\n'


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def cell(figure: float, form: str) -> str:
    return NOT_MEASURED if math.isnan(figure) else form.format(figure)


def _time(us: float) -> str:
    unit, form = (1, "{:.1f} µs") if us < 1e3 else (1e3, "{:.2f} ms") if us < 1e6 else (1e6, "{:.1f} s")
    return cell(us / unit, form)


def reported(run: dict) -> dict:
    """A suite's `reported(row)` says which clock and which peers a recorded row is judged by."""
    as_reported = getattr(load_suite(run["suite"]), "reported", dict)
    return run | dict(rows=[as_reported(row) if row["correct"] else row for row in run["rows"]])


def _row(row: dict, limits: dict) -> list[str]:
    if not row["correct"]:
        return [row["name"], "WRONG" if "us" in row else "FAILED", "", "", ""]
    ours = row["us"].get("ours")
    peers = ", ".join(f"{name} {_time(us)}" for name, us in row["us"].items() if name != "ours")
    if ours is None:  # a baseline with no op of ours
        return [row["name"], "", f"{row['flops'] / min(row['us'].values()) / 1e6:.0f} TFLOP/s", peers, ""]
    peers += "".join(f" ({name} is off by {row['error'][name]:.0%})" for name in row.get("inexact", ()))
    rates = [f"{row['flops'] / ours / 1e6:.0f} TFLOP/s"] * bool(row["flops"])
    rates += [f"{share_of_copy(row, limits):.0%} of copy"] if row["bytes"] else []
    return [row["name"], _time(ours), ", ".join(rates), peers, cell(speedup(row), "{:.2f}×") if peers else ""]


def memory_table(title: str, rows: Sequence[dict], key: str = "gib", per_gib: float = 1) -> str:
    rows = [row for row in rows if row["correct"]]
    order = dict.fromkeys(["ours", *(who for row in rows for who in row[key])])
    body = (
        [
            row["name"],
            *(cell(row[key][who] / per_gib, "{:.1f} GiB") if who in row[key] else "" for who in order),
        ]
        for row in rows
    )
    return f"{title}:\n\n{table(['Case', *order], body)}"


def tables(run: dict) -> str:
    run, sections = reported(run), []
    for group in dict.fromkeys(row["group"] for row in run["rows"]):
        rows = (row for row in run["rows"] if row["group"] == group)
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
            verdict = "met" if measured >= goal else "**missed**"
            is_absent = complete and math.isnan(measured)
            yield [
                claim,
                f"{goal:.3g}",
                *(["", NOT_MEASURED] if is_absent else [f"{measured:.3f}", verdict]),
            ]

    return table(
        ["Target", "At least", "Measured", ""], (row for run in runs for row in judged(reported(run)))
    )


def _card_section(runs: Sequence[dict]) -> str:
    def each(values: Iterable[object]) -> str:
        return " and ".join(sorted(set(map(str, values))))

    setting = (
        f"Measured on {each(run['date'] for run in runs)} with JAX {each(run['jax'] for run in runs)}, "
        f"optax {each(run['optax'] for run in runs)} and driver {each(run['driver'] for run in runs)}. "
        f"A copy ran at {each(f'{run["limits"]["copy_tb_s"]:.2f}' for run in runs)} TB/s."
    )
    return "\n\n".join([f"## {runs[0]['card']}", setting, targets(runs), *map(tables, runs)])


def _runs(folder: pathlib.Path) -> list[dict]:
    return [json.loads(file.read_text(encoding="utf-8")) for file in sorted(folder.glob("*.json"))]


def docs() -> dict[pathlib.Path, str]:
    """The chart, and the page as it should stand: its own text down to the marker, then every result."""
    text = DOCS.read_text(encoding="utf-8").split(MARKER)[0]
    sections = [_card_section(_runs(folder)) for folder in sorted(RESULTS.iterdir())]
    return {
        DOCS: text + "\n\n".join([MARKER, *sections]) + "\n",
        CHART: chart.svg([*map(reported, _runs(RESULTS / CHARTED_CARD))]),
    }


def write_docs() -> None:
    for file, text in docs().items():
        file.write_text(text, encoding="utf-8")
