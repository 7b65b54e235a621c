"""The examples in the manual run, and its figures are those that were recorded."""

import pathlib
import re

import pytest

from benchmarks.harness import report

ROOT = pathlib.Path(__file__).parents[2]
PAGES = ["README.md", *sorted(file.relative_to(ROOT).as_posix() for file in ROOT.glob("docs/**/*.md"))]
MARKS = {
    "docs/generation.md": [pytest.mark.slow, pytest.mark.network],
    "docs/training.md": [pytest.mark.slow],
}


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [pytest.param(p, marks=MARKS.get(p, ())) for p in PAGES if examples(p)])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    exec("\n".join(examples(page)), {"__name__": "example"})


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files(page):
    for link in re.findall(r"\]\(([^)#:]+)[)#]", (ROOT / page).read_text(encoding="utf-8")):
        assert ((ROOT / page).parent / link).exists()


def test_the_performance_page_and_the_chart_show_the_recorded_results():
    for file, text in report.docs().items():
        assert file.read_text(encoding="utf-8") == text
