"""Programs and files that worked with a release work today. Each folder here holds what one release had."""

import contextlib
import dataclasses
import json
import tomllib
from pathlib import Path

import pytest

import onnx_fp16
from onnx_fp16 import OptimizationConfig
from tests.released.plans import FEED, planned_model
from tests.released.reports import write_reports
from tests.released.surface import command_surface, python_surface

HERE = Path(__file__).parent
SURFACES = [json.loads(path.read_text()) for path in sorted(HERE.glob("*/surface.json"))]


def released(part):
    return [pytest.param(name, then, id=name) for surface in SURFACES for name, then in surface[part].items()]


def files(pattern):
    return [pytest.param(path, id=path.relative_to(HERE).as_posix()) for path in sorted(HERE.glob(pattern))]


@pytest.mark.parametrize(("name", "then"), released("python"))
def test_a_public_name_takes_the_arguments_that_it_took(name, then):
    now = python_surface()[name]
    for part in ("bases", "members"):
        assert set(then.get(part, ())) <= set(now.get(part, ()))
    old, new = then.get("parameters", []), now.get("parameters", [])
    required = {name for name, _, default in old if default is None}  # These may have gained a default.
    new = [[name, kind, None if name in required else default] for name, kind, default in new]
    positional = [parameter for parameter in old if parameter[1] != "KEYWORD_ONLY"]
    assert new[: len(positional)] == positional
    assert [parameter for parameter in old if parameter not in new] == []
    assert [added for added in new if added not in old and added[2] is None] == [], "a new argument needs a default"


def test_no_subpackage_hides_a_public_name():
    subpackages = {path.stem for path in Path(onnx_fp16.__file__).parent.iterdir()}
    assert subpackages.isdisjoint(onnx_fp16.__all__)


@pytest.mark.parametrize(("name", "then"), released("commands"))
def test_a_command_takes_the_flags_that_it_took(name, then):
    now = command_surface()[name]
    assert now["arguments"][: len(then["arguments"])] == then["arguments"]
    for flag, old in then["flags"].items():
        assert now["flags"][flag]["takes_value"] == old["takes_value"], flag
        assert now["flags"][flag]["repeatable"] >= old["repeatable"], flag
    required = {flag for flag, new in now["flags"].items() if new["required"]}
    assert required <= {flag for flag, old in then["flags"].items() if old["required"]}


@pytest.mark.parametrize("path", files("*/configs/*"))
def test_a_config_file_gives_the_settings_that_it_holds(path):
    written = json.loads(path.read_text()) if path.suffix == ".json" else tomllib.loads(path.read_text())
    read = json.loads(json.dumps(dataclasses.asdict(OptimizationConfig.from_file(path))))
    assert written
    assert {key: read[key] for key in written} == written


@pytest.mark.parametrize("path", files("*/plans/model.json"))
def test_a_plan_gives_the_decisions_that_it_holds(path, convert, tmp_path):
    convert(planned_model(), [FEED], plan=path, save_plan=tmp_path / "again.json")
    then, now = (json.loads(file.read_text())["graphs"]["model"] for file in (path, tmp_path / "again.json"))
    assert all(then.values())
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
