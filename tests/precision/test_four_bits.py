"""`weights_precision="int4"`, and a folder's own 4-bit graphs."""

import numpy as np
import onnx
import pytest

from onnx_fp16 import InputError, OptimizationConfig, optimize
from tests.kit import matrix, nodes, normal, parse, run, runs_in, save, stored

FEED = {"x": normal(6, 48)}


def layers():
    text = """(float[N,48] x) => (float[N,40] y) {
        [first] h = MatMul(x, w) t = Tanh(h) [second] y = Gemm<transB=1>(t, v, bias) }"""
    return parse(text, w=matrix(), v=matrix(40, 48), bias=normal(40))


def test_the_verdict_is_against_the_four_bit_model_and_their_cost_stands_beside_it(convert):
    model, report = convert(layers(), FEED, weights_precision="int4")
    (exact,), (coarse,) = (run(each, FEED) for each in (layers(), model))
    assert runs_in(model, "MatMulNBits") == ["float16"] * 2 and report.error < 3e-3
    assert report.quantisation.error == pytest.approx(np.linalg.norm(coarse - exact) / np.linalg.norm(exact), rel=0.05)
    assert 0.02 < report.quantisation.error < 0.2 and "4-BIT WEIGHTS" in str(report).splitlines()[1]


@pytest.mark.parametrize(("mask", "hides_with"), [("attention_mask", 0), ("key_padding_mask", 1)])
def test_their_cost_leaves_out_padding_whatever_its_mask_is_called(convert, mask, hides_with):
    text = f"""(float[N,L,48] x, int64[N,L] {mask}) => (float[N,L,48] y) {{
        is_hidden = Equal({mask}, hiding) where = Unsqueeze(is_hidden, last) kept = Where(where, zero, x)
        context = ReduceMean<axes=[1]>(kept) h = MatMul(context, w) y = Add(x, h) }}"""
    source = parse(text, w=matrix(), hiding=np.array(hides_with), last=np.array([2]), zero=0.0)
    is_real = np.arange(6) < np.array([[6], [2]])
    loud_padding = normal(2, 6, 48) * np.where(is_real, 1, 30)[..., None].astype(np.float32)
    feed = {"x": loud_padding, mask: np.where(is_real, 1 - hides_with, hides_with)}
    model, report = convert(source, feed, weights_precision="int4", fp16=False)
    exact, coarse = (run(each, feed)[0][is_real] for each in (source, model))
    assert report.quantisation.error == pytest.approx(np.linalg.norm(coarse - exact) / np.linalg.norm(exact), rel=1e-3)


def test_the_blocks_are_those_of_onnxruntimes_own_quantiser(convert):
    theirs = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer", reason="needs the export extra")
    quantiser = theirs.MatMulNBitsQuantizer(layers(), block_size=32, is_symmetric=True)
    quantiser.process()
    ours = stored(convert(layers(), weights_precision="int4", fp16=False, verify=False)[0])
    for name in ("w_Q4", "w_scales"):
        np.testing.assert_array_equal(ours[name].ravel(), stored(quantiser.model.model)[name].ravel())


def test_a_blocked_layer_is_not_quantised(convert):
    model, _ = convert(layers(), weights_precision="int4", node_block_list=["second"], verify=False)
    assert (len(nodes(model, "MatMulNBits")), runs_in(model, "Gemm")) == (1, ["float"])


@pytest.mark.parametrize("settings", [{"target": "tensorrt"}, {"half_type": "bfloat16"}])
def test_what_has_no_such_operator_is_refused(settings):
    with pytest.raises(InputError, match="int4"):
        OptimizationConfig(weights_precision="int4", **settings)


@pytest.mark.parametrize(("precision", "stems"), [(None, ["model_fp16", "model_q4f16"]), ("int4", ["model_q4f16"])])
def test_a_folders_own_four_bit_graph_is_converted_as_it_is(convert, tmp_path, precision, stems):
    (source := tmp_path / "source/onnx").mkdir(parents=True)
    save(layers(), source / "model.onnx")
    own = convert(layers(), weights_precision="int4", node_block_list=["second"], fp16=False, verify=False)[0]
    save(own, source / "model_q4.onnx")
    config = OptimizationConfig(provider="simulated", weights_precision=precision)
    report = optimize(source.parent, tmp_path / "out", config, samples=[FEED])
    assert list(report.graphs) == [f"onnx/{stem}.onnx" for stem in stems]
    assert len(nodes(onnx.load(tmp_path / "out/onnx/model_q4f16.onnx"), "MatMulNBits")) == 1
    assert report.graphs["onnx/model_q4f16.onnx"].quantisation.error > 0.02
