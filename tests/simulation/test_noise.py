import numpy as np
import pytest

from onnx_fp16.testing import simulated_session
from tests.kit import parse


@pytest.mark.parametrize(
    ("draw", "mean", "deviation"),
    [
        ("RandomNormalLike<mean=2.0, scale=3.0>(x)", 2, 3),
        ("RandomUniformLike<low=1.0, high=4.0>(x)", 2.5, 0.75**0.5),
        ("RandomNormal<shape=[300,300]>()", 0, 1),
    ],
)
@pytest.mark.parametrize("opset", [10, 17])
def test_noise_has_its_distribution_is_the_same_on_every_run_and_differs_by_node(draw, mean, deviation, opset):
    model = parse(f"(float[300,300] x) => (float[300,300] a, float[300,300] b) {{ a = {draw}  b = {draw} }}", opset)
    with simulated_session(model) as session:
        (a, b), (again, _) = (session.run(None, {"x": np.zeros((300, 300), np.float32)}) for _ in range(2))
    assert (a.mean(), a.std()) == pytest.approx((mean, deviation), abs=0.05)
    assert np.array_equal(a, again)
    assert not np.allclose(a, b)
