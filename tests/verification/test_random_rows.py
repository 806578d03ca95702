"""Seeded outputs of several kinds, in which a few rows are damaged just beyond what is allowed.

Neither the batching nor more good rows may change a verdict, and rounding alone never fails.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pytest

from onnx_fp16 import OptimizationConfig, VerificationError, verify
from tests.kit import matrix, normal, parse

ROWS, MORE_ROWS = 24, 400
POINTS = np.random.default_rng(0).uniform(-40, 40, (32, 3)).astype(np.float32)


@dataclass
class Kind:
    """The reference computes `y` from `s = x`. The candidate has `s = half(x) + fault`, where `fault` is an input."""

    output: str
    body: str
    draw: Callable
    damage: Callable
    """Gives the fault for one row."""
    stored: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)

    def verdict(self, x, fault, batch):
        head = f"(float[N,{x.shape[1]}] x, float[N,{x.shape[1]}] fault) => ({self.output})"
        starts = ("s = Identity(x)", "h = Cast<to=10>(x) r = Cast<to=1>(h) s = Add(r, fault)")
        models = [parse(f"{head} {{ {start} {self.body} }}", **self.stored) for start in starts]
        feeds = [{"x": x[at : at + batch], "fault": fault[at : at + batch]} for at in range(0, len(x), batch)]
        try:
            report = verify(
                *models,
                OptimizationConfig(provider="simulated", input_roles={"*": "data"}, **self.settings),
                samples=feeds,
            )
        except VerificationError as error:
            report = error.report
        assert report.rows == len(x)
        return report.verdict, report.unseen.misses


def heavy_tails(rng, rows):
    return rng.standard_normal((rows, 48)) * np.exp(rng.standard_normal((rows, 1)) * 1.5).clip(0.05, 1000)


def predictions(rng, rows):
    return rng.lognormal(0, 2, (rows, 1)).clip(0.6, 5e4)


def boxes_and_scores(rng, rows):
    return np.hstack([rng.uniform(100, 640, (rows, 4)), rng.uniform(0.5, 1, (rows, 1))])


def near_a_point(rng, rows):
    return POINTS[rng.integers(0, len(POINTS), rows)] + rng.normal(0, 0.05, (rows, 3))


def close_scores(rng, rows):
    return np.hstack([np.full((rows, 1), 6.0), np.full((rows, 1), 5.98), rng.standard_normal((rows, 6))])


NEAREST = "q = Unsqueeze(s, one) d = Sub(q, points) far = ReduceSumSquare<axes=[2], keepdims=0>(d) y = ArgMin<axis=1, keepdims=0>(far)"
KINDS = {
    "heavy tails": Kind("float[N,48] y", "y = MatMul(s, w)", heavy_tails, lambda row: row * 0.012, {"w": matrix()}),
    "[N, 1]": Kind("float[N,1] y", "y = Identity(s)", predictions, lambda row: row * 0.02),
    "[N]": Kind("float[N] y", "y = Squeeze(s, one)", predictions, lambda row: row * 0.02, {"one": [1]}),
    "rows second": Kind("float[48,N] y", "y = Transpose(s)", heavy_tails, lambda row: row * 0.012),
    "boxes beside scores": Kind("float[N,5] y", "y = Identity(s)", boxes_and_scores, lambda _: [0, 0, 0, 0, 0.06]),
    "a common offset": Kind(
        "float[N,1] y", "y = Add(s, far)", lambda rng, rows: rng.standard_normal((rows, 1)), lambda _: 1.2, {"far": 5e3}
    ),
    "by distance": Kind(
        "int64[N] y",
        NEAREST,
        near_a_point,
        lambda _: [0.5, 0, 0],
        {"one": [1], "points": np.vstack([POINTS, POINTS + np.float32([0.6, 0, 0])])},
    ),
    "its own tolerance": Kind(
        "int64[N] y, float[N,8] z",
        "y = ArgMax<axis=1, keepdims=0>(s) z = Identity(s)",
        close_scores,
        lambda _: np.eye(8)[1] * 0.03,
        settings={"output_tolerances": {"y": 1e-3}},
    ),
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_two_damaged_rows_fail_in_any_batching_and_among_any_number_of_good_ones(kind, seed):
    rng = np.random.default_rng(seed)
    x = kind.draw(rng, MORE_ROWS).astype(np.float32)
    fault = np.zeros_like(x)
    for batch in (5, MORE_ROWS):
        assert kind.verdict(x, fault, batch) == ("passed", 0)

    for row in rng.choice(ROWS, 2, replace=False):
        fault[row] = kind.damage(x[row])
    for rows, batch in ((ROWS, 1), (ROWS, 5), (ROWS, ROWS), (MORE_ROWS, MORE_ROWS)):
        assert kind.verdict(x[:rows], fault[:rows], batch) == ("failed", 2), (rows, batch)


def test_an_axis_along_which_examples_affect_each_other_has_no_rows(convert):
    source = parse("(float[N,48] x) => (float[N,48] y) { m = ReduceMean<axes=[0]>(x) y = Sub(x, m) }")
    assert convert(source, {"x": normal(8, 48)})[1].rows == 1


def test_a_fixed_batch_has_rows_too(convert):
    assert convert(parse("(float[8,48] x) => (float[8,48] y) { y = Tanh(x) }"), {"x": normal(8, 48)})[1].rows == 8
