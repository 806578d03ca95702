"""What the user docs of a release show works today, and so do the files that users stored with it.

Each folder here holds the examples, the flags and the files of one release.
"""

import contextlib
import dataclasses
import json
import tomllib
from pathlib import Path

import numpy as np
import pytest
import typer

import onnx_fp16
from onnx_fp16 import OptimizationConfig
from onnx_fp16.cli import app
from tests import examples
from tests.evaluation.models import encoder, tokens
from tests.kit import dense, run, save
from tests.released.plans import FEED, planned_model
from tests.released.reports import write_reports

HERE = Path(__file__).parent


def files(pattern):
    return [pytest.param(path, id=path.relative_to(HERE).as_posix()) for path in sorted(HERE.glob(pattern))]


def pages_with(find):
    """The pages in which `find` finds examples. Examples that two releases share run once."""
    return list({str(found): page for page in files("*/examples/**/*.md") if (found := find(*page.values))}.values())


@pytest.mark.parametrize("page", pages_with(lambda page: examples.blocks(page, "python")))
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples.run_python(page)


@pytest.mark.parametrize("page", pages_with(examples.commands))
def test_the_commands_run(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples.run_commands(page, cli)


@pytest.mark.parametrize("path", files("*/flags.txt"))
def test_the_flags_that_the_text_names_exist(path):
    parameters = [each for command in typer.main.get_command(app).commands.values() for each in command.params]
    today = {flag for each in parameters for flag in (*each.opts, *each.secondary_opts)}
    assert set(path.read_text().split()) - today == {"--help"}


def test_the_table_of_python_names_holds(tmp_path):
    model, feed = dense()
    config = dataclasses.replace(OptimizationConfig(), provider="simulated")
    report = onnx_fp16.optimize(model=model, output=tmp_path / "half.onnx", config=config, samples=feed, force=False)
    assert isinstance(report, onnx_fp16.Report)
    assert json.loads(report.to_json())["verdict"] == report.to_dict()["verdict"] == "passed"

    strict = dataclasses.replace(config, tolerance=1e-9)
    with pytest.raises(onnx_fp16.VerificationError) as failure:
        onnx_fp16.verify(reference=model, candidate=tmp_path / "half.onnx", config=strict, samples=feed)
    assert failure.value.report.verdict == "failed"

    (tmp_path / "folder").mkdir()
    save(model, tmp_path / "folder" / "model.onnx")
    assert isinstance(onnx_fp16.optimize(tmp_path / "folder", tmp_path / "out", config), onnx_fp16.FolderReport)
    assert isinstance(onnx_fp16.evaluate(model, feed, config), onnx_fp16.Evaluation)
    assert {ValueError, onnx_fp16.OnnxFp16Error} <= set(onnx_fp16.InputError.__mro__)
    assert isinstance(failure.value, onnx_fp16.OnnxFp16Error) and issubclass(onnx_fp16.ConversionWarning, Warning)


def test_the_example_of_padding_runs():
    """The manual leaves its model and its session to the reader."""
    model, feed = encoder(), tokens(5)
    padded, unpad = onnx_fp16.pad_batch(model, feed, axes="tokens", multiple=8)
    assert padded["input_ids"].shape == (2, 8)
    np.testing.assert_allclose(unpad(run(model, padded))[0], run(model, feed)[0])


@pytest.mark.parametrize("path", files("*/configs/*"))
def test_a_config_file_gives_the_settings_that_it_holds(path):
    written = json.loads(path.read_text()) if path.suffix == ".json" else tomllib.loads(path.read_text())
    flags = {key: written[key] for key in ("op_libraries", "trust_remote_code") if key in written}
    read = json.loads(json.dumps(dataclasses.asdict(OptimizationConfig.from_file(path, **flags))))
    assert written
    assert {key: read[key] for key in written} == written


@pytest.mark.parametrize("path", files("*/plans/model.json"))
def test_a_plan_gives_the_decisions_that_it_holds(path, convert, tmp_path):
    convert(planned_model(), [FEED], plan=path, save_plan=tmp_path / "again.json")
    then, now = (json.loads(file.read_text())["graphs"]["model"] for file in (path, tmp_path / "again.json"))
    assert all(then.values())
    assert [entry.pop("split") for entry in now["kept_fp32"] if entry["op"] == "MatMul"] == [True]
    assert {key: now[key] for key in then} == then


@pytest.fixture(scope="module")
def todays_reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    with contextlib.chdir(tmp_path_factory.mktemp("runs")):
        write_reports(folder)
    return folder


def outline(data, path=""):
    """Each key, with the kind of value that it has. The items of a list share their keys."""
    if isinstance(data, dict):
        return {entry for key, value in data.items() for entry in outline(value, f"{path}.{key}")}
    if isinstance(data, list):
        return {(path, "list")}.union(*(outline(item, f"{path}[]") for item in data))
    return {(path, "number" if type(data) in (int, float) else type(data).__name__)}


@pytest.mark.parametrize("path", files("*/reports/*.json"))
def test_a_report_has_the_keys_that_it_had(path, todays_reports):
    then, now = (json.loads(file.read_text()) for file in (path, todays_reports / path.name))
    assert outline(then) <= outline(now)
    assert (now["schema_version"], now.get("verdict")) == (then["schema_version"], then.get("verdict"))
