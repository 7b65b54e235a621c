"""The command: checks and times suites on this machine's GPU, prints tables, and records the results."""

import argparse
import datetime
import importlib.metadata
import json
import pkgutil
import re
import subprocess
import sys

from benchmarks import suites
from benchmarks.harness import report, workers
from benchmarks.harness import run as harness_run

SUITES = [module.name for module in pkgutil.iter_modules(suites.__path__) if module.name != "limits"]
FIRST = ("quantized", "rows_add", "rowwise")  # The throttling that large GEMMs cause would slow these.


def setting() -> dict:
    """The GPU is named by `nvidia-smi`, so that this process holds none of the device's memory."""
    query = ["nvidia-smi", "--id=0", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        card, driver = subprocess.check_output(query, text=True).strip().split(", ")
    except (OSError, subprocess.CalledProcessError):
        sys.exit("The benchmarks need an NVIDIA GPU, and nvidia-smi finds none.")
    versions = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "optax")}
    return dict(card=card, driver=driver, **versions, date=str(datetime.date.today()))


def record(run: dict) -> None:
    folder = report.RESULTS / re.sub(r"\W+", "-", run["card"]).lower()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{run['suite']}.json").write_text(report.to_json(run), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", choices=SUITES, metavar="SUITE", help=f"of {', '.join(SUITES)}")
    parser.add_argument("--workers", type=int, default=workers.COUNT, help="processes that compile")
    parser.add_argument("--docs", action="store_true", help="only rewrite docs/performance.md and the chart")
    options = parser.parse_args()
    if options.docs:
        return report.write_docs()

    machine, (copy,), runs = setting(), harness_run.run("limits", options.workers), []
    if not copy["correct"]:
        sys.exit("The copy that bandwidths are measured against failed.")
    machine["limits"] = {"copy_tb_s": round(copy["bytes"] / copy["us"]["XLA"] / 1e6, 3)}
    # One at a time: a process keeps the memory that autotuning took, and several suites' fill the GPU.
    for suite in sorted(dict.fromkeys(options.suites or SUITES), key=lambda suite: suite not in FIRST):
        runs.append(machine | dict(suite=suite, rows=harness_run.run(suite, options.workers)))
        record(runs[-1])
    print(*map(report.tables, runs), report.targets(runs), sep="\n\n")
    if wrong := [row["name"] for run in runs for row in run["rows"] if not row["correct"]]:
        sys.exit(f"Wrong or failed: {json.dumps(wrong, ensure_ascii=False)}")


if __name__ == "__main__":
    main()
