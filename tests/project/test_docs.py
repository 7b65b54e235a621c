"""The examples in the manual run, and its generated pages are current."""

import pathlib
import re

import jax
import pytest

from benchmarks.harness import report
from docs import build_api

ROOT = pathlib.Path(__file__).parents[2]
PAGES = ["README.md", *sorted(file.relative_to(ROOT).as_posix() for file in ROOT.glob("docs/**/*.md"))]
MARKS = {
    "docs/generation.md": [pytest.mark.slow, pytest.mark.network],
    "docs/training.md": [pytest.mark.slow],
}
NNX = "from flax import nnx"


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def run(blocks):
    code = "\n".join(blocks)
    with jax.numpy_rank_promotion("allow" if "flax" in code else "raise"):  # flax's layers rely on it
        exec(code, {"__name__": "example"})


@pytest.mark.parametrize("page", [pytest.param(p, marks=MARKS.get(p, ())) for p in PAGES if examples(p)])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    run(block for block in examples(page) if NNX not in block)


@pytest.mark.oldest
def test_the_nnx_example_runs():
    pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))
    (block,) = (block for block in examples("docs/accelerate.md") if NNX in block)
    run([block])


def anchors(file):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    for link, anchor in re.findall(
        r"\]\(([^)#:]*)(?:#([^)]+))?\)", (ROOT / page).read_text(encoding="utf-8")
    ):
        file = (ROOT / page).parent / link if link else ROOT / page
        assert file.exists()
        assert not anchor or anchor in anchors(file), f"{file.name} has no heading for #{anchor}"


def test_the_performance_page_and_the_chart_show_the_recorded_results():
    for file, text in report.docs().items():
        assert file.read_text(encoding="utf-8") == text


def test_the_api_reference_is_current():
    assert build_api.PAGE.read_text(encoding="utf-8") == build_api.page(), "Run `make docs`."


def test_the_api_reference_has_every_public_name_that_the_manual_and_the_notebooks_use():
    files = [*(ROOT / page for page in PAGES), *ROOT.glob("notebooks/*.ipynb")]
    text = "\n".join(file.read_text(encoding="utf-8") for file in files)
    used = set(re.findall(r"(?<![\w/.])(?:xt\.testing|xt|training)\.(?!(?:md|testing)\b)\w+", text))
    assert "xt.rms_norm" in used
    assert used - set(build_api.entries()) == set()
