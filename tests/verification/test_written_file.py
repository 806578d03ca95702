"""The check is about the bytes that were written, and about all that callers may feed them."""

import numpy as np
import onnx
import pytest

from onnx_fp16 import OptimizationConfig, VerificationError, optimize, verify
from onnx_fp16.graph import functions
from tests.kit import dense, matrix, normal, parse, save

SIMULATED = OptimizationConfig(provider="simulated")


def two_inputs(declared):
    return parse(f"({declared}) => (float[N,48] y) {{ p = MatMul(a, w) y = Sub(p, b) }}", w=matrix())


@pytest.mark.parametrize(
    ("declared", "cause"),
    [
        ("float[4,48] a, float[N,48] b", "axis 0 of 'a' fixed at 4"),
        ("float[N,48] a, float[N,48] b, float[1] c", "needs the input 'c'"),
    ],
)
def test_a_candidate_that_takes_fewer_feeds_than_the_reference_fails(declared, cause):
    feed = {"a": normal(4, 48), "b": normal(4, 48, seed=1)}
    with pytest.raises(VerificationError, match=cause):
        verify(two_inputs("float[N,48] a, float[N,48] b"), two_inputs(declared), SIMULATED, samples=feed)


def test_inputs_in_another_order_give_a_warning():
    report = verify(two_inputs("float[N,48] a, float[N,48] b"), two_inputs("float[N,48] b, float[N,48] a"), SIMULATED)
    assert any("another order" in warning for warning in report.warnings)


@pytest.mark.parametrize(("op", "loads"), [("Sinh", False), ("Relu", True)])
def test_a_node_without_any_kernel_fails_behind_one_that_only_the_target_has(op, loads):
    head = "(float[N,48] x) => (float[N,48] y)"
    half = f"n = Cast<to=16>(x) v = Cast<to=16>(w) h = MatMul(n, v) s = {op}(h) y = Cast<to=1>(s)"
    models = [parse(f"{head} {{ {body} }}", 22, 10, w=matrix()) for body in (f"h = MatMul(x, w) y = {op}(h)", half)]
    if loads:
        assert verify(*models, SIMULATED, samples={"x": normal(4, 48)}).verdict == "passed"
    else:
        with pytest.raises(VerificationError, match=r"kernel for the node 's' \(Sinh\)"):
            verify(*models, SIMULATED, samples={"x": normal(4, 48)})


def test_a_large_file_is_loaded_as_it_is_and_not_as_we_would_mend_it(convert, monkeypatch):
    text = "(float[N,48] x) => (float[N,48] y) { a = MatMul(x, u) b = MatMul(a, v) y = MatMul(b, w) }"
    source = parse(text, u=matrix(), v=matrix(seed=2), w=matrix(seed=3))
    monkeypatch.setenv("ONNX_FP16_SEGMENT_BYTES", "5000")
    converted, report = convert(source)
    assert any("in segments" in note for note in report.notes)
    converted.graph.value_info.append(onnx.helper.make_tensor_value_info("a", onnx.TensorProto.FLOAT, None))
    with pytest.raises(VerificationError, match="does not load"):
        verify(source, converted, SIMULATED)


def test_every_graph_that_stands_for_the_source_is_checked(tmp_path):
    (tmp_path / "source").mkdir()
    save(dense()[0], tmp_path / "source/model.onnx")
    optimize(tmp_path / "source", tmp_path / "out", SIMULATED)
    save(dense()[0], tmp_path / "out/onnx/other.onnx")
    (report,) = verify(tmp_path / "source", tmp_path / "out", SIMULATED).graphs.values()
    assert "onnx/other.onnx stands for no graph" in report.warnings[0]

    wrong = parse("(float[N,48] x) => (float[N,48] y) { y = Neg(x) }")
    save(wrong, tmp_path / "out/onnx/model.onnx")
    with pytest.raises(VerificationError, match=r"onnx/model\.onnx: "):
        verify(tmp_path / "source", tmp_path / "out", SIMULATED)


def test_a_fault_in_our_own_inlining_shows(convert, monkeypatch):
    source = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17, "own": 1]>
        g (float[N,48] x) => (float[N,48] y) { y = own.Bend(x) }
        <domain: "own", opset_import: ["": 17]> Bend (a) => (b) { b = Tanh(a) }""")
    assert convert(source)[1].dropped == []

    def inline_wrongly(model, inline=functions.inline):
        model = inline(model)
        for node in model.graph.node:
            node.op_type = node.op_type.replace("Tanh", "Sigmoid")
        return model

    monkeypatch.setattr(functions, "inline", inline_wrongly)
    with pytest.raises(VerificationError, match="Run as the two files are, output 'y' differs"):
        convert(source)


def test_strict_excuses_no_near_tie():
    text = "(float[N,8] x) => (int64[N] y) { s = Add(x, nudge) y = ArgMax<axis=1, keepdims=0>(s) }"
    models = [parse(text, nudge=np.float32(np.eye(8)[1] * size)) for size in (0, 0.02)]
    feed = {"x": np.float32([[6, 5.99, 0, 0, 0, 0, 0, 0], [6, 0, 1, 0, 0, 0, 0, 0]])}
    assert [excuse.kind for excuse in verify(*models, SIMULATED, samples=feed).excused] == ["near tie"]
    with pytest.raises(VerificationError, match="row 0"):
        verify(*models, OptimizationConfig(provider="simulated", strict=True), samples=feed)


def test_a_probe_that_was_dropped_is_named_with_its_reason(convert):
    source = parse("(float[N,48] x) => (float[N,48] y) { s = Sub(top, x) y = Sqrt(s) }", top=4.0)
    (dropped,) = convert(source, {"x": normal(2, 48)})[1].dropped
    assert "4×" in dropped.name and dropped.reason == "the fp32 model gives NaN for it"
