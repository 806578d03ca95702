"""An fp32 product that needs more than TF32's 10 bits is computed in parts."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest

from onnx_fp16 import VerificationError, verify
from tests.kit import matrix, nodes, normal, parse, run, save

PRODUCTS = {
    "MatMul": ("MatMul(x, w)", (8, 64), (64, 64), 17),
    "Gemm": ("Gemm<transB=1>(x, w, b)", (8, 64), (64, 64), 9),
    "Conv": ("Conv(x, w, b)", (8, 64, 1), (64, 64, 1), 17),
    "ConvTranspose": ("ConvTranspose(x, w, b)", (8, 64, 1), (64, 64, 1), 17),
    "Einsum": ('Einsum<equation="ab,bc->ac">(x, w)', (8, 64), (64, 64), 17),
}


def angles(op="MatMul"):
    product, shape, weight, opset = PRODUCTS[op]
    text = f"(float{list(shape)} x) => (float[8,64] y) {{ a = {product} s = Sin(a) f = Flatten(s) y = MatMul(f, v) }}"
    return parse(text, opset, w=normal(*weight, scale=30), b=normal(64), v=matrix(64, 64)), {
        "x": normal(*shape, seed=3)
    }


@pytest.mark.parametrize("op", PRODUCTS)
def test_just_that_product_is_split_and_it_counts_once(convert, op):
    source, feed = angles(op)
    model, report = convert(source, feed)
    assert (report.split_products, report.needs_tf32_off) == (["a"], False)
    assert (report.fp16_flop_share, report.split_flop_share, report.fp16_weight_share) == pytest.approx(
        (0.5, 1, 0.5), abs=0.01
    )
    np.testing.assert_allclose(run(model, feed)[0], run(source, feed)[0], atol=1e-2)


def test_onnxruntime_folds_the_weights_parts_and_leaves_the_rest_whole(convert, tmp_path):
    model, _ = convert(*angles())
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    optimised = onnx.load(tmp_path / "optimised.onnx")
    assert (len(nodes(optimised, "Mul")), len(nodes(optimised, "Sub"))) == (1, 3)
    assert len(nodes(optimised, "MatMul") + nodes(optimised, "Gemm")) == 4


def test_a_file_that_needs_tf32_off_fails_on_a_gpus_defaults_and_says_so(convert):
    source, feed = angles()
    model, report = convert(source, feed, tf32=False)
    assert (report.split_products, report.needs_tf32_off) == ([], True)
    with pytest.raises(VerificationError, match="The cause is TF32.*--no-tf32"):
        verify(source, model, samples=feed)


def test_a_plan_repeats_the_split(convert, tmp_path):
    source, feed = angles()
    path, plan = save(source, tmp_path / "source.onnx"), tmp_path / "plan.json"
    model, _ = convert(path, feed, save_plan=plan)
    kept = json.loads(plan.read_text())["graphs"]["model"]["kept_fp32"]
    assert [entry["output"] for entry in kept if entry.get("split")] == ["a"]
    assert convert(path, plan=plan, verify=False)[0] == model
