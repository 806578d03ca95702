import inspect
import warnings

import numpy as np
import onnx
import onnxconverter_common
import pytest

from onnx_fp16 import ConversionWarning, compat
from onnx_fp16.compat import auto_convert_mixed_precision, convert_float_to_float16, convert_float_to_float16_model_path
from onnx_fp16.testing import simulated_session
from tests.kit import FLOAT, HALF, dense, matrix, nodes, normal, parse, run, runs_in, save, stored


def interface(model):
    return {value.name: value.type.tensor_type.elem_type for value in (*model.graph.input, *model.graph.output)}


def in_real_fp16(model, feed):
    with simulated_session(model) as session:
        return session.run(None, feed)


def with_maximum():
    return parse(
        """(float[N,48] x) => (float[N,48] y) {
            h = MatMul(x, w)
            m = Max(h, x)
            y = MatMul(m, v)
        }""",
        w=matrix(),
        v=matrix(seed=2),
    )


def with_cancellation():
    """Eight healthy layers, and beside the fourth a sum that costs fp16 its digits."""
    layers = [f"[layer{at}] h{at + 1} = MatMul({'back' if at == 4 else f'h{at}'}, w{at})" for at in range(8)]
    layers[4:4] = ["[up] high = Add(h4, offset)", "[down] back = Sub(high, offset)"]
    model = parse(
        "(float[N,48] h0) => (float[N,48] h8, float[N,48] h2) {" + "\n".join(layers) + "}",
        offset=np.full(48, 2000, np.float32),
        **{f"w{at}": matrix(seed=at) for at in range(8)},
    )
    return model, {"h0": normal(4, 48)}


@pytest.mark.parametrize(
    "name", ["convert_float_to_float16", "convert_float_to_float16_model_path", "auto_convert_mixed_precision"]
)
def test_signatures_and_defaults_are_the_librarys(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters for module in (compat, onnxconverter_common))
    assert [(p.name, p.kind, p.default) for p in ours.values()] == [
        (p.name, p.kind, p.default) for p in theirs.values()
    ]


def test_the_librarys_module_names_can_be_imported():
    from onnx_fp16.compat import auto_mixed_precision, float16

    assert float16.convert_float_to_float16 is convert_float_to_float16
    assert "Resize" in float16.DEFAULT_OP_BLOCK_LIST
    assert auto_mixed_precision.auto_convert_mixed_precision is auto_convert_mixed_precision


@pytest.mark.parametrize(("keep", "declared", "dtype"), [(False, HALF, np.float16), (True, FLOAT, np.float32)])
def test_the_result_is_whole_and_the_source_untouched(keep, declared, dtype):
    model, feed = dense()
    before = model.SerializeToString()
    with warnings.catch_warnings(action="error"):
        half = convert_float_to_float16(model, keep_io_types=keep)
    assert model.SerializeToString() == before
    onnx.checker.check_model(half, full_check=True)
    assert interface(half) == {"x": declared, "y": declared}
    assert {array.dtype.name for array in stored(half).values()} == {"float16"}
    np.testing.assert_allclose(run(half, {"x": feed["x"].astype(dtype)})[0], run(model, feed)[0], atol=5e-3)


def test_an_activation_that_overflows_is_found_on_synthetic_input():
    text = "(float[N,48] x) => (float[N,48] y) { h = MatMul(x, w) o = MatMul(h, w) y = LayerNormalization(o, g) }"
    model, feed = parse(text, w=matrix() * 400, g=np.ones(48, np.float32)), {"x": normal(4, 48)}
    (given,) = in_real_fp16(convert_float_to_float16(model, keep_io_types=True), feed)
    np.testing.assert_allclose(given, run(model, feed)[0], atol=1e-2)


def test_a_fault_that_cannot_be_mended_is_raised():
    with pytest.raises(ValueError, match="could not be mended.*keep_io_types=True"):
        convert_float_to_float16(parse("(float[N,48] x) => (float[N,48] y) { y = Mul(x, big) }", big=5e4))


def test_a_model_that_cannot_be_run_gets_the_static_plan_and_a_warning():
    text = "(float[N,48] x) => (float[N,48] y) { h = MatMul(x, w) y = made.up.Op(h) }"
    with pytest.warns(ConversionWarning, match="unverified"):
        model = convert_float_to_float16(parse(text, domains=["made.up"], w=matrix()))
    assert runs_in(model, "MatMul") == ["float16"]


def test_the_graph_is_not_optimised():
    model = parse(
        "(float[2] x) => (float[2] y) { [pass] a = Identity(x) [one] b = Relu(a) [two] c = Relu(a) y = Add(b, c) }"
    )
    assert {"pass", "one", "two"} <= {node.name for node in nodes(convert_float_to_float16(model))}


@pytest.mark.parametrize(
    ("blocked", "maximum", "products"),
    [(None, "float", "float16"), ([], "float16", "float16"), ({"MatMul", "Max"}, "float", "float")],
)
def test_op_block_list_replaces_the_default_list(blocked, maximum, products):
    half = convert_float_to_float16(with_maximum(), op_block_list=blocked)
    assert (runs_in(half, "Max"), runs_in(half, "MatMul")) == ([maximum], [products] * 2)


def test_only_an_operator_beyond_the_default_list_is_warned_of_as_absent():
    with pytest.warns(ConversionWarning) as caught:
        convert_float_to_float16(with_maximum(), op_block_list=[*compat.DEFAULT_OP_BLOCK_LIST, "MatMull"])
    assert ["'MatMull'" in str(warning.message) for warning in caught] == [True]


def test_node_block_list_holds_names_and_no_globs():
    model, _ = dense()
    model.graph.node[0].name, model.graph.node[2].name = "product[0]*", "product0"
    half = convert_float_to_float16(model, node_block_list=["product[0]*"])
    assert runs_in(half, "MatMul") == ["float", "float16"]
    assert stored(half)["w"].dtype == np.float32


def test_an_empty_name_blocks_the_nodes_without_one():
    model, _ = dense()
    model.graph.node[0].name = ""
    assert runs_in(convert_float_to_float16(model, node_block_list=[""]), "MatMul") == ["float", "float16"]


@pytest.mark.parametrize(("keep", "wide"), [(["x"], {"x"}), (("y",), {"y"}), ([], set()), (np.True_, {"x", "y"})])
def test_keep_io_types_may_list_names(keep, wide):
    half = convert_float_to_float16(dense()[0], keep_io_types=keep)
    assert {name for name, declared in interface(half).items() if declared == FLOAT} == wide


def test_keeping_half_of_a_cache_keeps_both():
    model = parse("(float[2] x, float[2] past) => (float[2] present) { present = Add(x, past) }")
    half = convert_float_to_float16(model, keep_io_types=["past"])
    assert interface(half) == {"x": HALF, "past": FLOAT, "present": FLOAT}


def test_a_misspelt_name_to_keep_is_warned_of():
    with pytest.warns(ConversionWarning, match="no input or output 'X'. Did you mean 'x'"):
        convert_float_to_float16(dense()[0], keep_io_types=["X"])


@pytest.mark.parametrize("weight", [3e4, 2e5, 1e-9])
def test_a_real_weight_is_never_clamped(weight):
    model = parse("(float[2] x) => (float[2] y) { y = Mul(x, w) }", w=[weight, -weight])
    feed = {"x": np.float32([0.5, 1])}
    (result,) = in_real_fp16(convert_float_to_float16(model, keep_io_types=True), feed)
    np.testing.assert_allclose(result, [weight / 2, -weight], rtol=1e-3)


def test_limits_are_warned_of_only_where_they_ask_for_clamping():
    model, _ = dense()
    with warnings.catch_warnings(action="error"):
        widest = convert_float_to_float16(model, 5.96e-08, 65504.0, False, True)
    for limits in ({"max_finite_val": 0.1}, {"min_positive_val": 0.1}):
        with pytest.warns(ConversionWarning, match="have no effect"):
            assert convert_float_to_float16(model, **limits) == widest


def test_a_converted_model_is_refused_unless_the_check_is_off():
    model, feed = dense()
    half = convert_float_to_float16(model, keep_io_types=True)
    with pytest.raises(ValueError, match="already converted to float16"):
        convert_float_to_float16(half)
    again = convert_float_to_float16(half, keep_io_types=True, check_fp16_ready=False)
    np.testing.assert_array_equal(run(again, feed)[0], run(half, feed)[0])


def test_a_path_in_place_of_a_model_is_a_value_error():
    with pytest.raises(ValueError, match="convert_float_to_float16_model_path"):
        convert_float_to_float16("model.onnx")


def test_a_file_with_external_data_gives_a_whole_model_and_nothing_is_written_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr("onnx_fp16.storage.writer.MAX_INLINE_BYTES", 1000)  # As for a model above 2 GB.
    model, feed = dense()
    path = save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    half = convert_float_to_float16_model_path(path, keep_io_types=True)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
    np.testing.assert_array_equal(stored(half)["w"], matrix().astype(np.float16))
    np.testing.assert_allclose(run(half, feed)[0], run(model, feed)[0], atol=5e-3)


def close_enough(expected, actual):
    assert len(expected) == len(actual) == 2
    return all(np.abs(a - b).max() < 0.05 for a, b in zip(expected, actual, strict=True))


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("check", [{"validate_fn": close_enough}, {"atol": 0.05}])
def test_mixed_precision_keeps_in_fp32_what_fails_the_check_and_little_else(check, keep):
    model, feed = with_cancellation()
    before, expected = model.SerializeToString(), run(model, feed)
    mixed = auto_convert_mixed_precision(model, feed, keep_io_types=keep, **check)
    assert close_enough(expected, in_real_fp16(mixed, feed))
    assert runs_in(mixed, "MatMul") == ["float16"] * 8
    assert set(interface(mixed).values()) == {FLOAT if keep else HALF}
    assert model.SerializeToString() == before


def test_the_callers_check_is_the_only_one():
    model, feed = with_cancellation()
    mixed = auto_convert_mixed_precision(model, feed, lambda *_: True)
    assert runs_in(mixed, "down") == ["float16"]


def test_both_checks_must_hold():
    model, feed = with_cancellation()
    for check in ({"validate_fn": lambda *_: True, "atol": 0.05}, {"validate_fn": close_enough, "atol": 1e3}):
        assert runs_in(auto_convert_mixed_precision(model, feed, **check), "down") == ["float"]


def test_rtol_alone_holds_for_each_element_as_in_numpy():
    model = parse("(float[2] x) => (float[2] y) { y = Sub(x, one) }", one=1.0)
    feed = {"x": np.float32([1000, 1.0007])}  # The norm hides the second element's error.
    mixed = auto_convert_mixed_precision(model, feed, rtol=0.01, keep_io_types=True)
    assert np.allclose(run(model, feed)[0], in_real_fp16(mixed, feed)[0], rtol=0.01)


def test_a_near_tie_is_not_excused():
    model = parse("(float[3] x) => (int64[1] best) { h = Relu(x) best = ArgMax(h) }")
    feed = {"x": np.float32([1, 1.0001, 0])}
    mixed = auto_convert_mixed_precision(model, feed, rtol=0, keep_io_types=True)
    assert in_real_fp16(mixed, feed)[0].tolist() == [1]


@pytest.mark.parametrize(
    ("check", "message"),
    [
        ({}, "cannot both be `None`"),
        ({"validate_fn": lambda *_: False}, "validation failed for original fp32 model"),
        ({"rtol": 1e-7}, "validation failed for final fp16 model.*keep_io_types=True"),
    ],
)
def test_a_check_that_cannot_pass_is_a_value_error(check, message):
    with pytest.raises(ValueError, match=message):
        auto_convert_mixed_precision(*dense(), **check)


def test_an_error_in_the_callers_function_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        auto_convert_mixed_precision(*dense(), lambda *_: 1 / 0)


def test_the_modules_are_where_the_library_has_them(tmp_path):
    from onnx_fp16.compat.auto_mixed_precision_model_path import auto_convert_mixed_precision_model_path
    from onnx_fp16.compat.float16 import convert_np_to_float16

    assert convert_np_to_float16(np.float32([1.5, 1e6])).tolist() == [1.5, 1e4]
    model, feed = dense()
    source, target = save(model, tmp_path / "m.onnx"), tmp_path / "out" / "half.onnx"
    auto_convert_mixed_precision_model_path(
        source, feed, target, ["CPUExecutionProvider"], "w.data", rtol=0.01, atol=0.01
    )
    assert sorted(path.name for path in target.parent.iterdir()) == ["half.onnx", "w.data"]
    assert {array.dtype.name for array in stored(onnx.load(target)).values()} == {"float16"}
    with pytest.raises(ValueError, match="source files"):
        auto_convert_mixed_precision_model_path(source, feed, source, None)
