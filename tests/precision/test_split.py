"""Strict fp16 weights keep every digit of a table that needs them."""

import numpy as np
import pytest

from onnx_fp16.precision.split import split_tensors
from onnx_fp16.storage.scratch import scratch_space
from onnx_fp16.targets import CUDA
from onnx_fp16.testing import assert_no_fp32_weights, simulated_session
from tests.kit import matrix, normal, parse, run

FREQUENCIES = (1e6 ** (-np.arange(48) / 48)).astype(np.float32)


@pytest.mark.parametrize(
    "values",
    [
        FREQUENCIES,
        normal(100) * np.float32(1e30),
        normal(100) * np.float32(1e-25),
        np.float32([0, np.inf, -np.inf, 0.1]),
        np.float32([np.finfo(np.float32).min, 0.1, 1.7e9]),
        np.zeros(3, np.float32),
    ],
)
@pytest.mark.parametrize("ir", [3, 8])
def test_the_parts_add_up_to_the_very_same_bits(values, ir):
    declared = f", float[{len(values)}] table" if ir < 4 else ""
    model = parse(f"(float x{declared}) => (float[N] y) {{ y = Mul(x, table) }}", opset=9, ir=ir, table=values)
    with scratch_space() as scratch:
        split_tensors(model, ["table"], CUDA.half, scratch)
    assert_no_fp32_weights(model)
    np.testing.assert_array_equal(run(model, {"x": np.ones((), np.float32)})[0], values)


@pytest.mark.parametrize(
    "settings", [{}, {"fp16": False}, {"optimization_level": 0}, {"converter": "onnxconverter-common"}]
)
def test_rotary_positions_stay_right_far_beyond_the_samples(convert, settings):
    text = """(float[N,48] x, int64[N,1] at) => (float[N,48] y) {
        p = Cast<to=1>(at) a = Mul(p, frequencies) c = Cos(a) k = MatMul(x, w) y = Mul(k, c) }"""
    source = parse(text, frequencies=FREQUENCIES, w=matrix())
    model, _ = convert(source, verify=False, weights_precision="float16", **settings)
    assert_no_fp32_weights(model)
    feed = {"x": normal(8, 48), "at": np.arange(32000, 32008)[:, None]}
    with simulated_session(model) as session:
        np.testing.assert_allclose(session.run(None, feed)[0], run(source, feed)[0], atol=5e-3)
