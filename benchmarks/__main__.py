"""The command: checks and times suites on this machine's GPU, prints tables, and records the results."""

import argparse
import datetime
import importlib.metadata
import json
import os
import pkgutil
import re
import subprocess
import sys

from benchmarks import harness, report, suites

SUITES = [module.name for module in pkgutil.iter_modules(suites.__path__)]


def _card() -> tuple[str, str]:
    """From `nvidia-smi`, so that this process holds none of the device's memory."""
    query = ["nvidia-smi", "--id=0", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        name, driver = subprocess.check_output(query, text=True).strip().split(", ")
    except (OSError, subprocess.CalledProcessError):
        sys.exit("The benchmarks need an NVIDIA GPU, and nvidia-smi finds none.")
    return name, driver


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", choices=SUITES, metavar="SUITE", help=f"of {', '.join(SUITES)}")
    parser.add_argument(
        "--workers", type=int, default=min(os.cpu_count() or 1, 16), help="processes that compile"
    )
    parser.add_argument(
        "--docs", action="store_true", help="only rewrite docs/performance.md from the results"
    )
    options = parser.parse_args()
    if options.docs:
        return report.write_docs()

    card, driver = _card()
    versions = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "optax")}
    chosen = list(dict.fromkeys(["limits", *(options.suites or SUITES)]))
    rows = {}
    for i, row in harness.run(chosen, workers=options.workers):
        rows[i] = row
        print(row["name"], row.get("us") or row["failure"], file=sys.stderr)

    rows = [rows[i] for i in sorted(rows)]
    for suite in map(harness.load_suite, chosen):  # A suite may have a driver of its own.
        rows += suite.rows() if hasattr(suite, "rows") else []
    limits = {"copy_tb_s": round(rows[0]["bytes"] / rows[0]["us"]["XLA"] / 1e6, 3)}
    folder = report.RESULTS / re.sub(r"\W+", "-", card).lower()
    folder.mkdir(parents=True, exist_ok=True)
    setting = dict(card=card, driver=driver, **versions, date=str(datetime.date.today()), limits=limits)
    runs = [setting | dict(suite=s, rows=[row for row in rows if row["suite"] == s]) for s in chosen[1:]]
    for run in runs:
        (folder / f"{run['suite']}.json").write_text(report.to_json(run), encoding="utf-8")
    print(*map(report.tables, runs), report.targets(runs), sep="\n\n")
    if wrong := [row["name"] for row in rows if not row["correct"]]:
        sys.exit(f"Wrong or failed: {json.dumps(wrong, ensure_ascii=False)}")


if __name__ == "__main__":
    main()
