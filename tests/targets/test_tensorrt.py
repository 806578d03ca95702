import json
import shlex

import numpy as np
import pytest

from onnx_fp16 import InputError
from onnx_fp16.report import Engine
from onnx_fp16.report.text import trtexec_line
from onnx_fp16.runtime import engine
from tests.cuda.models import CASES
from tests.kit import dense, nodes, normal, parse, runs_in, save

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


def test_the_shapes_reach_from_the_least_that_the_model_takes_to_the_longest_probe(convert, without_builder):
    model = parse("(float[N,1,T] audio) => (float[N,4,?] y) { y = Conv(audio, w) }", w=normal(4, 1, 7))
    _, report = convert(model, {"audio": normal(4, 1, 300)}, target="tensorrt")
    least, typical, greatest = report.engine.shapes["audio"]
    assert (least, typical, greatest[0], greatest[2] > 300) == ([1, 1, 8], [4, 1, 300], 4, True)


def test_an_input_that_holds_sizes_is_given_by_its_values(convert, without_builder):
    model = parse('(float[1,2,4,4] x, int64[4] size) => (float[1,2,?,?] y) { y = Resize(x, "", "", size) }')
    feeds = [{"x": normal(1, 2, 4, 4), "size": np.array([1, 2, side, side])} for side in (6, 8, 12)]
    _, report = convert(model, feeds, target="tensorrt")
    assert report.engine.shapes["size"][::2] == [[1, 2, 6, 6], [1, 2, 12, 12]]


def test_the_line_is_quoted_for_cmd_on_windows(monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Windows")
    assert trtexec_line(Engine(None, {}), r"C:\my models\a.onnx", True).startswith(
        r'trtexec "--onnx=C:\my models\a.onnx" '
    )


def test_no_operator_is_written_that_an_older_parser_lacks(convert, without_builder):
    text = """(float[N,48] x) => (float[N,48] y) {
        s = Mul(x, x)  m = ReduceMean(s, last)  e = Add(m, tiny)  r = Sqrt(e)  n = Div(x, r)  y = Mul(n, gain)
    }"""
    model = parse(text, 23, 10, last=[-1], tiny=1e-5, gain=normal(48))
    written = (
        nodes(convert(model, target=target, verify=False)[0], "RMSNormalization") for target in ("cuda", "tensorrt")
    )
    assert list(map(len, written)) == [1, 0]


@pytest.mark.parametrize(
    "builder", ["without_builder", pytest.param(None, marks=[pytest.mark.tensorrt, needs_builder])]
)
def test_swish_a_normalisation_and_an_input_that_is_an_output(convert, request, builder):
    if builder:
        request.getfixturevalue(builder)
    text = "(float[N,2,4,4] x, float[N] offset) => (float[N,2,4,4] y, float[N] offset) { s = Swish(x) y = MeanVarianceNormalization(s) }"
    converted, report = convert(parse(text, 24, 10), {"x": normal(2, 2, 4, 4), "offset": normal(2)}, target="tensorrt")
    assert (runs_in(converted, "MeanVarianceNormalization"), list(report.engine.shapes)) == (
        ["float"],
        ["x", "__offset"],
    )
