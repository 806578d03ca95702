import numpy as np
import onnx
import pytest

import onnx_fp16
from onnx_fp16 import testing
from onnx_fp16.testing import assert_no_fp32_weights, assert_outputs_close
from tests.kit import dense, normal, parse


def test_the_public_names_are_these():
    assert {name: callable(getattr(onnx_fp16, name)) for name in onnx_fp16.__all__} == dict.fromkeys(
        """ConversionWarning Evaluation FolderReport InputError OnnxFp16Error OptimizationConfig Report VerificationError
        evaluate optimize pad_batch verify""".split(),  # noqa: SIM905
        True,
    )
    assert testing.__all__ == ["assert_no_fp32_weights", "assert_outputs_close", "simulated_session"]


def test_weights_are_found_everywhere_and_listed_by_size():
    model = parse(
        """(float[2] x, bool flag) => (float[?] y) {
            listed = Constant<value_floats=[1.0, 2.0]>()
            y = If(flag) <then_branch = a () => (float[3] inner) <float[3] inner = {1, 2, 3}> {},
                          else_branch = b () => (float[?] r) { r = Resize(x, "", scales) }>
        }
        <domain: "local", opset_import: ["": 17]> F () => (held) { held = Constant<value=float[4] {1, 2, 3, 4}>() }""",
        plain=normal(6),
        scalar=[1.0],
        scales=[2.0, 2.0],
        half=np.float16([1, 2]),
    )
    values, places = (onnx.numpy_helper.from_array(array, "sparse") for array in (normal(5), np.arange(5)))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, places, [99]))
    with pytest.raises(AssertionError) as raised:
        assert_no_fp32_weights(model)
    listed = [line.split("'")[1] for line in str(raised.value).splitlines()[1:-1]]
    assert listed == ["plain", "sparse", "held", "inner", "listed"]
    assert_no_fp32_weights(model, allow=["p*", *listed[1:]])


def test_the_reports_names_exempt_what_was_kept(convert):
    model, report = convert(*dense(), node_block_list=["first"])
    with pytest.raises(AssertionError, match="9.2 kB +'w'"):
        assert_no_fp32_weights(model)
    assert_no_fp32_weights(model, allow=report.fp32_weights)


def test_outputs_are_held_to_the_tolerance(convert):
    source, feed = dense()
    model, _ = convert(source, feed)
    assert assert_outputs_close(source, model, [feed]).verdict == "passed"
    with pytest.raises(AssertionError, match="Output 'y' fails"):
        assert_outputs_close(source, model, [feed], tolerance=1e-5)


def test_weights_in_attributes_count_and_the_failure_says_why_they_stay(convert):
    text = "(float[N,3] x) => (float[N,1] y) { y = ai.onnx.ml.LinearRegressor<coefficients=[1.0,2.0,3.0]>(x) }"
    model, report = convert(parse(text, domains=["ai.onnx.ml"]))
    assert (report.fp32_weights, report.fp16_weight_share) == (["y.coefficients"], 0)
    with pytest.raises(AssertionError, match="attributes of LinearRegressor have no fp16 form"):
        assert_no_fp32_weights(model)
