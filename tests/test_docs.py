"""The examples in the manual run, and its figures are those that were recorded."""

import pathlib
import re

import pytest

from benchmarks import report

ROOT = pathlib.Path(__file__).parents[1]
PAGES = ["README.md", "docs/architecture.md", "docs/ops/matmul.md"]


@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})


def test_the_performance_page_shows_the_recorded_results():
    assert report.DOCS.read_text(encoding="utf-8") == report.docs()
