"""The manual's examples run, its links lead somewhere, and it names every setting."""

import dataclasses
import re
from pathlib import Path

import pytest

from onnx_fp16 import OptimizationConfig, Report
from tests import examples

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples.blocks(page, "python")], ids=lambda page: page.name
)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples.run_python(page)


@pytest.mark.parametrize("page", [page for page in PAGES if examples.commands(page)], ids=lambda page: page.name)
def test_commands_run(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples.run_commands(page, cli)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(("data", "page"), [(OptimizationConfig, "config.md"), (Report, "reports.md")])
def test_every_field_is_documented(data, page):
    text = (ROOT / "docs" / page).read_text("utf-8")
    assert [field.name for field in dataclasses.fields(data) if f"`{field.name}`" not in text] == []
