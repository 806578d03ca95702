"""Quantised patterns stay whole, so that a runtime still fuses them."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

from onnx_fp16 import ConversionWarning
from tests.kit import OLD_RUNTIME, matrix, nodes, normal, parse, runs_in

FEED = {"x": normal(4, 64)}
pytestmark = pytest.mark.filterwarnings("ignore:Under half")


def four_bit(scale=0.03):
    text = """(float[N,64] x) => (float[N,64] y) {
        h = MatMul(x, v) w = DequantizeLinear<axis=0, block_size=32>(q, scales) [packed] y = MatMul(h, w) }"""
    model = parse(text, 21, 10, v=matrix(64, 64), scales=scale * (1 + np.abs(normal(2, 64))))
    values = np.random.default_rng(0).integers(-7, 8, 64 * 64).tolist()
    model.graph.initializer.append(helper.make_tensor("q", TensorProto.INT4, [64, 64], values))
    return model


def as_loaded(model, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return Counter(node.op_type for node in nodes(onnx.load(tmp_path / "loaded.onnx")))


def feeds_its_product(model):
    (dequantiser,) = nodes(model, "DequantizeLinear")
    return [node.op_type for node in nodes(model) if dequantiser.output[0] in node.input] == ["MatMul"]


def test_a_quantised_weight_and_its_product_become_fp16_together(convert, tmp_path):
    model, report = convert(four_bit(), FEED)
    assert feeds_its_product(model) and runs_in(model, "packed") == ["float16"]
    assert (report.fp16_flop_share, report.quantised_flop_share) == (1, 0.5)
    assert "50 % of matrix work has quantised" in str(report)
    assert OLD_RUNTIME or as_loaded(model, tmp_path)["MatMulNBits"] == 1


@pytest.mark.parametrize(
    ("scale", "settings"),
    [(1e-7, {"atol": 1e-12}), (0.03, {"node_block_list": ["packed"]}), (0.03, {"op_block_list": ["DequantizeLinear"]})],
)
def test_where_one_of_them_needs_fp32_both_stay_as_they_are(convert, tmp_path, scale, settings):
    model, _ = convert(four_bit(scale), FEED, **settings)
    assert feeds_its_product(model) and runs_in(model, "packed") == ["float"]
    assert as_loaded(model, tmp_path)["MatMulNBits"] == 1


def test_an_opset_without_fp16_scales_leaves_the_pattern_alone(convert):
    text = "(float[N,64] x) => (float[N,64] y) { w = DequantizeLinear(q, scale) y = MatMul(x, w) }"
    model, _ = convert(parse(text, 17, q=(matrix(64, 64) * 200).astype(np.int8), scale=0.01), FEED)
    assert feeds_its_product(model) and runs_in(model, "MatMul") == ["float"]


def eight_bit(last=""):
    text = f"""(float[N,64] x) => (float[N,64] y) {{
        t = Tanh(x) q, scale, zero = DynamicQuantizeLinear(t) sums = MatMulInteger(q, w, zero) wide = Cast<to=1>(sums)
        both = Mul(scale, step) scaled = Mul(wide, both) z = Add(scaled, bias) y = {last or "Relu(z)"} }}"""
    more = {"v": matrix(64, 64)} if last else {}
    return parse(text, w=(matrix(64, 64) * 200).astype(np.int8), step=0.01, bias=normal(64), **more)


def test_a_model_that_computes_in_integers_is_left_alone_and_that_is_said(convert):
    with pytest.warns(ConversionWarning, match="nothing to gain"):
        model, report = convert(eight_bit(), FEED)
    assert (report.error, report.repair_runs, report.fp16_flop_share, report.quantised_flop_share) == (0, 0, 0, 1)
    assert not report.casts_added and runs_in(model, "Tanh") == ["float"]


def test_a_float_layer_beside_an_integer_one_is_converted_and_no_fusion_is_lost(convert, tmp_path):
    source = eight_bit("MatMul(z, v)")
    model, report = convert(source, FEED)
    assert (report.fp16_flop_share, report.quantised_flop_share) == (0.5, 0.5)
    assert runs_in(model, "Add") == ["float"]
    assert (
        as_loaded(model, tmp_path)["DynamicQuantizeMatMul"] == as_loaded(source, tmp_path)["DynamicQuantizeMatMul"] == 1
    )


def test_what_the_grid_amplifies_is_mended_without_a_search(convert):
    model, report = convert(eight_bit("MatMul(z, v)"), {"x": normal(15, 64)}, tolerance=1.5e-3)
    assert runs_in(model, "Tanh") == ["float"] and runs_in(model, "MatMul") == ["float16"]
    assert report.repair_runs < 4
