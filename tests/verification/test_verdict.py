"""`verify` on whole models: a pass is never false, and a failure never for nothing."""

import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest

from onnx_fp16 import InputError, OptimizationConfig, VerificationError, verify
from onnx_fp16.runtime.executor import Executor
from onnx_fp16.runtime.process import worker
from tests.kit import dense, matrix, normal, parse, runs_in


def check(reference, candidate, samples, **settings):
    return verify(reference, candidate, OptimizationConfig(provider="simulated", **settings), samples=samples)


def failure(*arguments, **settings):
    with pytest.raises(VerificationError) as raised:
        check(*arguments, **settings)
    assert raised.value.report.verdict == "failed"
    return raised.value.report


def pair(body, shape="N", **values):
    """The same body in fp32, and in fp16 between casts."""
    head = f"(float[{shape}] i) => (float[{shape}] o)"
    halves = {name: np.float16(value) for name, value in values.items()}
    return (
        parse(f"{head} {{ x = Identity(i) {body} o = Identity(y) }}", **values),
        parse(f"{head} {{ x = Cast<to=10>(i) {body} o = Cast<to=1>(y) }}", **halves),
    )


SQUARE = pair("[square] s = Mul(x, x) y = Div(s, x)")


def test_an_overflow_fails_and_its_first_node_is_named():
    assert check(*SQUARE, {"i": np.float32([30])}).verdict == "passed"
    report = failure(*SQUARE, [{"i": np.float32([30])}, {"i": np.float32([300])}])
    assert report.first_bad_node == "square"
    assert "Output 'o' fails on sample 2: 1 of its 1 values are infinite" in report.failures[0]
    assert report.failures[-1] == "No tolerance would pass."


def test_an_infinity_that_is_absorbed_neither_fails_nor_takes_the_blame():
    harmless = "[cube] c = Pow(x, three) t = Tanh(c)"
    feed = {"i": np.float32([300])}
    assert check(*pair(f"{harmless} y = Mul(x, t)", three=3.0), feed).error == 0
    assert failure(*pair(f"{harmless} g = Mul(x, t) [late] y = Mul(g, g)", three=3.0), feed).first_bad_node == "late"


def test_the_tolerance_that_a_failure_names_does_pass():
    models, feed = pair("a = Add(x, far) y = Sub(a, far)", far=20.0), {"i": normal(500)}
    named = float(re.search(r"tolerance of (\S+\d)", failure(*models, feed).failures[-1])[1])
    assert check(*models, feed, tolerance=named).verdict == "passed"
    failure(*models, feed, tolerance=named * 0.8)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("h = Cast<to=10>(i) o = Add(h, i)", "does not load"),
        ("o = acme.Twist(i)", "does not load"),
        ("o = Gather(i, far)", "does not run"),
    ],
)
def test_a_candidate_that_does_not_load_or_run_fails(body, cause):
    candidate = parse(f"(float[N] i) => (float[N] o) {{ {body} }}", domains=["acme"], far=[99])
    assert cause in failure(SQUARE[0], candidate, {"i": np.float32([3])}).failures[0]


def test_a_candidate_that_lacks_an_output_fails():
    candidate = parse("(float[N] i) => (float[N] other) { other = Identity(i) }")
    assert "lacks the output 'o'" in failure(SQUARE[0], candidate, {"i": np.float32([3])}).failures[0]


@pytest.mark.skipif(os.name != "posix", reason="sends a POSIX signal")
def test_a_candidate_that_crashes_the_runtime_fails(monkeypatch):
    open_session = Executor.open

    def crash_on_the_written_file(executor, model):
        session = open_session(executor, model)
        if executor.as_deployed:
            worker().process.send_signal(signal.SIGSEGV)
        return session

    monkeypatch.setattr(Executor, "open", crash_on_the_written_file)
    assert "crashed with status -11" in failure(*SQUARE, {"i": np.float32([3])}).failures[0]


def test_blank_samples_show_nothing_alone_and_do_no_harm_among_others(convert):
    source, feed = dense()
    candidate, blank = convert(source, feed)[0], {"x": np.zeros((4, 48), np.float32)}
    assert check(source, candidate, [blank, feed]).verdict == "passed"
    assert "Nothing was shown" in failure(source, candidate, [blank]).failures[0]


def test_nan_in_the_reference_is_bad_input():
    with pytest.raises(InputError, match="sample 1: .*'o' already holds NaN"):
        check(*SQUARE, {"i": np.float32([0])})


def test_each_output_can_have_its_own_tolerance():
    text = "(float[N] x) => (float[N] y, float[N] aux) { y = Neg(x) aux = Mul(x, gain) }"
    models, feed = (parse(text, gain=1.0), parse(text, gain=1.05)), {"x": normal(8)}
    outputs = failure(*models, feed).outputs
    assert (outputs["y"].passed, outputs["aux"].passed) == (True, False)
    for setting in (0.06, "ignore", lambda a, b: np.allclose(a, b, rtol=0.06), lambda a, b: 1e-3):
        assert check(*models, feed, output_tolerances={"a*": setting}).verdict == "passed"
    for setting in (0.04, lambda a, b: np.allclose(a, b), lambda a, b: 0.5):
        failure(*models, feed, output_tolerances={"a*": setting})
    assert "Nothing was shown" in failure(*models, feed, output_tolerances={"*": "ignore"}).failures[0]


def test_random_operators_draw_the_same_noise_in_both_models(convert):
    text = """(float[N,48] x) => (float[N,48] y) {
        h = MatMul(x, w) a = RandomNormalLike(h) b = RandomNormalLike(h) c = Sub(a, b) y = Add(h, c) }"""
    model, report = convert(parse(text, w=matrix()), [{"x": normal(rows, 48)} for rows in (2, 5)])
    assert report.error < 1e-3
    assert b"seed" not in model.SerializeToString()


@pytest.mark.parametrize(
    ("outputs", "body", "cause"),
    [
        ("float[N] b, float[N] a", "a = Abs(x) b = Neg(x)", "outputs in another order"),
        ("int64[N] a, float[N] b", "m = Abs(x) a = Cast<to=7>(m) b = Neg(x)", r"'a' is a tensor\(int64\)"),
        ("seq(float[N]) a, float[N] b", "m = Abs(x) a = SequenceConstruct(m) b = Neg(x)", "'a' is a seq"),
    ],
)
def test_outputs_in_another_order_or_of_another_kind_fail(outputs, body, cause):
    reference = parse("(float[N] x) => (float[N] a, float[N] b) { a = Abs(x) b = Neg(x) }")
    with pytest.raises(VerificationError, match=cause):
        check(reference, parse(f"(float[N] x) => ({outputs}) {{ {body} }}"), {"x": np.float32([1, -2])})


def test_a_file_passes_though_only_cuda_has_one_of_its_fp16_kernels(convert):
    text = """(float[4,48] x, int64[4,1] rows) => (float[4,48] y) {
        h = MatMul(x, w)  m = ScatterND<reduction="max">(x, rows, h)  y = MatMul(m, w)
    }"""
    source, feed = parse(text, opset=18, w=matrix()), {"x": normal(4, 48), "rows": np.array([[0], [0], [2], [3]])}
    forced, _ = convert(source, verify=False, op_allow_list=["ScatterND"])
    assert runs_in(forced, "ScatterND") == ["float16"]
    assert verify(source, forced, OptimizationConfig(provider="simulated"), samples=[feed]).verdict == "passed"
    assert not any(kept.rule == "repair" for kept in convert(source, [feed])[1].kept_fp32)


def test_the_manuals_worked_example():
    head = "(float[N,2] x, float[N,2] off) => (float[N,2] y)"
    models = [parse(f"{head} {{ {body} }}") for body in ("y = Identity(x)", "y = Add(x, off)")]
    feed = {"x": np.float32([[30, 40], [60, 80], [12, 16]]), "off": np.float32([[0.03, 0.04], [0, 0.2], [0.3, 0.4]])}
    manual = (Path(__file__).parents[2] / "docs/verification.md").read_text("utf-8")
    roles = {"input_roles": {"x": "data"}}  # Otherwise it would be taken for a state that y is fed back to.
    report = failure(*models, feed, **roles)
    assert str(report).splitlines()[0] in manual and report.failures[0] in manual
    feed["off"][2] = 0
    assert (
        next(line for line in str(check(*models, feed, **roles)).splitlines() if line.startswith("Unseen rows"))
        in manual
    )
