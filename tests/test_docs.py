"""The manual's examples run, its links lead somewhere, and it names every setting."""

import dataclasses
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from onnx_fp16 import OptimizationConfig, Report, optimize
from tests.kit import dense, save

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    found = re.findall(rf"(<!-- not run -->\n)?```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    return [code for excused, code in found if not excused]


def local_commands(page):
    """Those on the example model; the others download, and the tests of export and evaluation cover them."""
    if page.parent.name == "guides":  # Their commands depend on each other, and have a test of their own.
        return []
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [
        shlex.split(line, comments=True)[1:] for line in lines if re.match(r"onnx-fp16 \w+ model(\.fp16)?\.onnx", line)
    ]
    return [command for command in commands if not {"cuda", "--data"} & set(command)]


@pytest.fixture
def example_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, feed = dense()
    Path("samples").mkdir()
    np.savez("samples/0.npz", **feed)
    optimize(save(model, "model.onnx"), "model.fp16.onnx", OptimizationConfig(verify=False))


@pytest.mark.usefixtures("example_folder")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples_run(page):
    namespace = {"__name__": "example"}
    for code in blocks(page, "python"):
        if "import torch" in code:
            pytest.importorskip("torch", reason="needs the export extra")
        exec(compile(code, page.name, "exec"), namespace)
    for name, function in list(namespace.items()):
        if name.startswith("test_"):
            function()
    assert len(namespace) > 2


@pytest.mark.usefixtures("example_folder")
@pytest.mark.parametrize("command", [command for page in PAGES for command in local_commands(page)], ids=" ".join)
def test_shell_examples_run(cli, command):
    status, _, errors = cli(*command)
    assert status == 0, errors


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
