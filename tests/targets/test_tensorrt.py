import json
import shlex

import numpy as np
import pytest

from onnx_fp16 import InputError
from onnx_fp16.runtime import engine
from tests.cuda.models import CASES
from tests.kit import dense, nodes, normal, parse, save

needs_builder = pytest.mark.skipif(not engine.builder_version(), reason="needs the tensorrt extra")


@pytest.fixture
def without_builder(monkeypatch):
    monkeypatch.setattr(engine, "builder_version", lambda: None)


def test_only_standard_operators_are_written_at_any_level(convert, without_builder):
    (model, feed), _ = CASES["transformer"]
    converted, report = convert(model, [feed], target="tensorrt", optimization_level=2)
    assert (report.verdict, report.target, report.fp16_flop_share) == ("passed", "tensorrt", 1)
    assert {node.domain for node in nodes(converted)} == {""}


def test_the_summary_has_the_trtexec_line_and_says_that_no_engine_was_built(cli, tmp_path, without_builder):
    for rows in (1, 4, 9):
        np.savez(tmp_path / f"{rows}.npz", x=normal(rows, 48))
    flags = ["--target", "tensorrt", "--samples", tmp_path, "--report", tmp_path / "report.json"]
    status, summary, _ = cli("optimize", save(dense()[0], tmp_path / "a.onnx"), "-o", tmp_path / "b c.onnx", *flags)
    words = shlex.split(summary[summary.index("trtexec ") :].partition("\n")[0])
    assert {f"--onnx={tmp_path}/b c.onnx", "--minShapes=x:1x48", "--optShapes=x:4x48", "--maxShapes=x:9x48"} < set(
        words
    )
    assert (status, "No engine was built" in summary, "for the target tensorrt" in summary) == (0, True, True)
    assert json.loads((tmp_path / "report.json").read_text())["engine"]["built_with"] is None


def test_an_operator_that_it_lacks_is_named_with_its_node(convert):
    text = "(float[N,2] x) => (float[N,2] y) { [scale] y = ai.onnx.ml.Scaler<offset=[0.0], scale=[2.0]>(x) }"
    with pytest.raises(InputError, match=r"no operator .*Scaler, which the node 'scale' needs"):
        convert(parse(text, domains=["ai.onnx.ml"]), target="tensorrt", verify=False)


@pytest.mark.tensorrt
@needs_builder
@pytest.mark.parametrize("half_type", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["transformer", "convnet", "rms_norm", "layer_norm_in_fp32"])
def test_an_engine_is_built_as_part_of_the_check(convert, name, half_type):
    (model, feed), settings = CASES[name]
    _, report = convert(model, [feed], target="tensorrt", half_type=half_type, **settings)
    assert report.verdict == "passed"
    assert report.engine.built_with.startswith("TensorRT for RTX")
