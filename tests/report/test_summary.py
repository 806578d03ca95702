"""A summary says only what holds for the model at hand."""

from dataclasses import replace

import onnx
import pytest

from onnx_fp16 import ConversionWarning
from tests.kit import matrix, normal, parse

FEED = {"x": normal(4, 64)}


def two_layers():
    text = "(float[N,64] x) => (float[N,64] y) { h = MatMul(x, v) [last] y = MatMul(h, w) }"
    return parse(text, v=matrix(64, 64), w=normal(64, 64))


def test_a_halved_file_is_not_said_to_gain_little_in_size(convert):
    with pytest.warns(ConversionWarning, match="Under half") as warnings:
        _, report = convert(two_layers(), [FEED], op_block_list=["MatMul"], weights_precision="float16")
    assert report.bytes_after < 0.6 * report.bytes_before
    (text,) = (str(each.message) for each in warnings)
    assert "in speed" in text and "in memory" in text and "size" not in text


@pytest.mark.filterwarnings("ignore:Under half")
@pytest.mark.parametrize("is_verified", [True, False])
def test_a_share_that_no_run_measured_is_called_an_estimate(convert, is_verified):
    _, report = convert(two_layers(), [FEED] if is_verified else None, node_block_list=["last"], verify=is_verified)
    assert ("an estimated" in str(report)) is not is_verified


@pytest.mark.parametrize(("runs", "text"), [(1, "1 run\n"), (2, "2 runs\n")])
def test_runs_are_counted_in_good_english(convert, runs, text):
    _, report = convert(two_layers(), [FEED])
    assert text in str(replace(report, repair_runs=runs))


def test_a_model_without_standard_operators_has_no_opset(tmp_path, cli):
    text = """<ir_version: 8, opset_import: ["ai.onnx.ml": 1]> g (float[N,2] x) => (float[N,2] y) {
        y = ai.onnx.ml.Scaler<scale=[2.0], offset=[1.0]>(x) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    _, out, _ = cli("inspect", tmp_path / "model.onnx")
    assert "no standard operators" in out and "opset 0" not in out


def test_the_page_says_what_to_do_next(tmp_path, cli):
    onnx.save(two_layers(), tmp_path / "model.onnx")
    cli("optimize", tmp_path / "model.onnx", "-o", tmp_path / "half.onnx", "--report", tmp_path / "report.html")
    assert "Next: Run again with --samples" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_file_that_is_newer_than_any_known_release_names_the_installed_one(convert, monkeypatch):
    monkeypatch.setattr("onnx_fp16.targets.cuda.serving._BY_OPSET", {})
    _, report = convert(two_layers(), [FEED])
    assert report.serving.oldest_onnxruntime == report.runtime["version"]
