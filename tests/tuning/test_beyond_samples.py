"""What probes find is mended where that is cheap, warned of where it is not, and fails if it is not finite."""

import numpy as np
import pytest

from onnx_fp16 import ConversionWarning, OptimizationConfig, VerificationError, verify
from tests.kit import dense, matrix, normal, parse, runs_in

FEED = {"x": normal(8, 48)}
SIMULATED = OptimizationConfig(provider="simulated")
# Beside an offset of 1, a quiet signal loses its digits.
OFFSET = parse(
    """(float[N,48] x) => (float[N,48] y) {
        h = MatMul(x, w) [up] u = Add(h, one) [down] d = Sub(u, one) y = MatMul(d, w) }""",
    w=matrix(),
    one=1.0,
)


def test_the_span_of_a_healthy_model_is_reported(convert):
    _, report = convert(*dense())
    assert (report.spans, report.warnings, report.repair_runs) == ({"x": "level 0.001× to 4×"}, [], 0)
    assert all(probe.passed and 0 < probe.error < 2e-3 for probe in report.probes)


def test_an_error_that_only_a_probe_shows_is_repaired(convert):
    model, report = convert(OFFSET, FEED)
    assert (runs_in(model, "down"), report.fp16_flop_share, report.warnings) == (["float"], 1, [])
    assert verify(OFFSET, model, SIMULATED, samples={"x": FEED["x"] / 300}).error < 2e-3


def test_a_probe_that_is_far_off_fails_like_a_sample(convert):
    with pytest.raises(VerificationError, match="fails on row . of the probe with 'x' at 0.001× its level"):
        convert(OFFSET, FEED, repair=False)


def test_a_probe_within_five_tolerances_is_a_warning_and_the_span_ends_before_it(convert):
    with pytest.warns(ConversionWarning, match="within tolerance on the probe with 'x' at 0.001× its level"):
        model, report = convert(OFFSET, FEED, repair=False, tolerance=0.1)
    assert (report.verdict, report.spans) == ("passed", {"x": "level 0.03× to 4×"})
    assert verify(OFFSET, model, SIMULATED, samples=FEED).probes == []


def test_probes_can_be_turned_off(convert):
    model, report = convert(OFFSET, FEED, probes=False)
    assert (runs_in(model, "down"), report.probes, report.spans) == (["float16"], [], {})
    assert convert(OFFSET, probes=False)[1].probes == []


def test_a_probe_that_cannot_be_made_finite_fails_the_run(convert):
    source = parse("(float[N] x) => (float[N] y) { y = Mul(x, x) }")
    with pytest.raises(VerificationError, match="fails on the probe with 'x' at 4× its level"):
        convert(source, {"x": np.float32([100, 90, 30])}, output_dtype="float16")


def test_a_probe_on_which_fp32_itself_is_unstable_is_left_out(convert):
    text = "(float[N,48] x) => (float[N,48] y) { h = MatMul(x, w) p = Pow(h, eight) y = Sin(p) }"
    _, report = convert(parse(text, w=matrix(), eight=8.0), {"x": FEED["x"] / 4}, repair=False, atol=1e-3)
    assert (report.warnings, report.spans) == ([], {"x": "level 0.001× to 1×"})
    assert "4×" in report.dropped[0].name


def test_the_users_function_sees_only_the_users_samples(convert):
    seen = []
    convert(*dense(), output_tolerances={"y": lambda ours, theirs: seen.append(ours) or True})
    assert len(seen) == 1
