"""A large constant is rewritten only where the graph shows it to be a mask, and then it stays finite."""

import numpy as np
import pytest

from onnx_fp16.compat import float16
from onnx_fp16.testing import simulated_session
from tests.kit import matrix, normal, parse, run, stored

OK = np.arange(48) < np.array([[48], [20], [1], [0]])
FEED = {"x": normal(4, 48), "ok": OK}


def scores(body, **values):
    text = f"(float[4,48] x, bool[4,48] ok) => (float[4,48] y) {{ s = MatMul(x, w) {body} }}"
    return parse(text, w=matrix() / 8, **values)


def in_half(model, feed):
    with simulated_session(model) as session:
        return session.run(None, feed)[0]


def added(count):
    terms = " ".join(f"t{at + 1} = Add(t{at}, m)" for at in range(count))
    return f"m = Where(ok, zero, fill) t0 = Identity(s) {terms} y = Softmax(t{count})"


SCALED = "t = Where(ok, s, fill) d = Div(t, temperature) y = Softmax(d)"


@pytest.mark.parametrize("fill", [-1e4, -3e4, -1e9, -1e30])
@pytest.mark.parametrize(
    ("body", "values"),
    [
        *((SCALED, {"temperature": temperature}) for temperature in (0.07, 0.4, 2.0)),
        *((added(count), {"zero": 0.0}) for count in (2, 3, 7)),
        (
            "a = Where(ok, s, fill) m = Where(ok, zero, more) t = Sum(a, m, m) y = Softmax(t)",
            {"zero": 0.0, "more": -2e4},
        ),
    ],
)
def test_a_mask_that_is_scaled_or_added_stays_finite_and_still_masks(convert, body, values, fill):
    source = scores(body, fill=fill, **values)
    result = in_half(convert(source, verify=False)[0], FEED)
    assert np.isfinite(result).all()
    np.testing.assert_allclose(result[:3], run(source, FEED)[0][:3], atol=3e-3)


def test_three_masks_get_a_smaller_stand_in_and_stay_in_fp16(convert):
    model, report = convert(scores(added(3), zero=0.0, fill=-1e9), verify=False)
    assert (stored(model)["fill"], report.kept_fp32) == (-20000, [])


def test_a_mask_that_is_scaled_down_keeps_its_strength(convert):
    source = scores(SCALED, fill=-1e9, temperature=1e4)
    assert in_half(convert(source, verify=False)[0], FEED)[1, 20:].max() == 0


@pytest.mark.parametrize(
    "body",
    [
        "b = Greater(s, big) y = Cast<to=1>(b)",
        "b = Less(big, s) y = Where(b, x, s)",
        "d = Sub(s, big) y = Sigmoid(d)",
        "m = Min(s, big) y = Tanh(m)",
        "p = Mul(x, big) t = Add(s, p) y = Softmax(t)",
        "t = Where(ok, s, big) b = Greater(t, edge) y = Cast<to=1>(b)",
        "t = Where(ok, s, big) b = Greater(t, x) y = Cast<to=1>(b)",
        "t = Where(ok, s, big) d = Div(t, x) y = Softmax(d)",
        "b = Less(x, s) t = Where(ok, s, big) u = Where(b, t, bigger) y = Softmax(u)",
    ],
)
def test_a_constant_that_is_no_mask_keeps_its_value(convert, body):
    model, _ = convert(scores(body, big=2e9, bigger=4e9, edge=4e4), verify=False)
    assert stored(model)["big"] == np.float32(2e9)


def test_a_timestamp_meets_its_threshold_in_fp32():
    text = "(int64[N] t) => (float[N] y) { f = Cast<to=1>(t) s = Mul(f, unit) d = Greater(s, cut) y = Cast<to=1>(d) }"
    model = float16.convert_float_to_float16(parse(text, unit=1e-3, cut=1.7e9), keep_io_types=True)
    assert in_half(model, {"t": np.array([16, 18]) * 10**11}).tolist() == [0, 1]
