"""What can cancel on its way into a root or a logarithm stays in fp32, whatever the samples show."""

import numpy as np
import pytest

from tests.kit import matrix, normal, parse, runs_in

DISTANCE = "q = ReduceSumSquare<axes=[1]>(x) p = MatMul(x, w) a = Sub(q, p) [sum] s = Add(a, positive)"


@pytest.mark.parametrize(
    ("body", "precision"),
    [
        (f"{DISTANCE} y = Sqrt(s)", "float"),
        (f"{DISTANCE} y = Log(s)", "float"),
        (f"{DISTANCE} r = Relu(s) y = Pow(r, half)", "float"),
        ("p = MatMul(x, w) [sum] s = Add(p, b) r = Relu(s) e = Add(r, positive) y = Log(e)", "float16"),
        ("p = MatMul(x, w) m = Abs(p) [sum] s = Add(m, positive) y = Sqrt(s)", "float16"),
    ],
)
def test_the_sum_and_its_product(convert, body, precision):
    stored = {"w": matrix(), "b": normal(48), "positive": np.abs(normal(48)), "half": 0.5}
    model, _ = convert(parse(f"(float[N,48] x) => (float[N,48] y) {{ {body} }}", **stored), verify=False)
    assert {*runs_in(model, "sum"), *runs_in(model, "MatMul")} == {precision}
