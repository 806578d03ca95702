"""The manual's examples run, its links lead somewhere, and it names every setting."""

import ast
import dataclasses
import re
from pathlib import Path

import pytest
from typer.main import get_command

from onnx_fp16 import Evaluation, OptimizationConfig, Report
from onnx_fp16.cli import app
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


@pytest.mark.parametrize(
    ("data", "page"), [(OptimizationConfig, "config.md"), (Report, "reports.md"), (Evaluation, "evaluation.md")]
)
def test_every_field_is_documented(data, page):
    text = (ROOT / "docs" / page).read_text("utf-8")
    assert [field.name for field in dataclasses.fields(data) if not re.search(f"`{field.name}[`.]", text)] == []


def test_each_flag_in_the_manual_exists():
    commands = get_command(app).commands.values()
    known = {flag for each in commands for option in each.params for flag in (*option.opts, *option.secondary_opts)}
    for name in (
        "commands",
        "config",
        "evaluation",
        "export",
        "numerics",
        "optimisation",
        "plans",
        "reports",
        "verification",
    ):
        named = re.findall(r"`(--[a-z][a-z0-9-]*)", (ROOT / f"docs/{name}.md").read_text("utf-8"))
        assert set(named) - known <= {"--help"}, name


def test_the_defaults_in_the_manual_are_the_real_ones():
    rows = re.findall(r"^\| `(\w+)` \|[^|]*\| `([^`]+)` \|", (ROOT / "docs/config.md").read_text("utf-8"), re.MULTILINE)
    stated = {field: ast.literal_eval(default) for field, default in rows if field != "revision"}
    assert len(stated) > 15 and stated == {field: getattr(OptimizationConfig(), field) for field in stated}
