"""Real half-precision arithmetic, as a check on the simulation from outside."""

import numpy as np
import pytest

from onnx_fp16 import OptimizationConfig, VerificationError, verify
from onnx_fp16.runtime.providers import check_health
from tests.kit import dense, matrix, normal, parse

BODIES = {
    "square": "s = Mul(h, h) y = Div(s, h)",
    "product": "t = Transpose(h) s = MatMul(h, t) y = Softmax(s)",
    "exponential": "d = Div(h, thirty) e = Exp(d) y = Log(e)",
    "power": "p = Pow(h, two) y = Sqrt(p)",
}


@pytest.fixture(scope="module", autouse=True)
def _needs_webgpu():
    if problem := check_health("webgpu").problem:
        pytest.skip(f"no WebGPU provider: {problem}")


def overflows(source, candidate, feed, provider):
    try:
        report = verify(
            source, candidate, OptimizationConfig(target="webgpu", provider=provider, tolerance=0.5), samples=feed
        )
    except VerificationError as error:
        report = error.report
    assert (report.method, list(report.outputs)) == (provider, ["y"])
    return report.verdict == "failed"


def test_a_conversion_is_verified_on_it_and_the_report_says_how(convert):
    _, report = convert(*dense(), target="webgpu", provider="webgpu")
    assert (report.method, report.cpu_nodes, 0 < report.error < 1e-2) == ("webgpu", [], True)


@pytest.mark.parametrize("body", BODIES)
def test_it_agrees_with_the_simulation_on_what_overflows(convert, body):
    text = f"(float[N,48] x) => (float[N,?] y) {{ g = MatMul(x, w) h = Abs(g) {BODIES[body]} }}"
    source = parse(text, w=matrix(), thirty=30.0, two=2.0)
    blind, _ = convert(source, target="webgpu", verify=False, node_allow_list=["*"])
    for scale, expected in ((2, False), (300, True)):
        feed = {"x": normal(4, 48) * np.float32(scale)}
        assert [overflows(source, blind, feed, provider) for provider in ("simulated", "webgpu")] == [expected] * 2
    assert not overflows(source, convert(source, feed, target="webgpu")[0], feed, "webgpu")
