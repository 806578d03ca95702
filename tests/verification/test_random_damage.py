"""Seeded graphs with fills, offsets, masks and selections: damage never passes, and rounding never fails.

Each case is judged in several batchings of the same rows, which must not change what is decided or excused.
"""

from dataclasses import dataclass

import numpy as np
import pytest

from onnx_fp16 import OptimizationConfig, VerificationError, verify
from tests.kit import parse

ROWS, WIDTH = 24, 32

MASKINGS = {
    "none": "masked = Identity(shifted)",
    "where": "masked = Where(ok, shifted, fill)",
    "added": "bias = Where(ok, zero, fill) masked = Add(shifted, bias)",
}
ENDINGS = {
    "scores": ("float[N,32] y", "y = Identity(masked)"),
    "softmax": ("float[N,32] y", "y = Softmax(masked)"),
    "best": ("int64[N,1] y", "y = ArgMax<axis=1>(masked)"),
    "top": ("float[N,3] y", "top, at = TopK(masked, three) y = GatherElements<axis=1>(x, at)"),
}


@dataclass
class Case:
    masking: str
    ending: str
    fill: float
    offset: float
    weights: np.ndarray
    x: np.ndarray
    ok: np.ndarray

    def model(self, weights, is_half):
        """In the half model only the product is rounded, so that an offset or a fill does no damage of its own."""
        product = "scores = MatMul(x, w)"
        if is_half:
            product, weights = "h = Cast<to=10>(x) p = MatMul(h, w) scores = Cast<to=1>(p)", weights.astype(np.float16)
        output, ending = ENDINGS[self.ending]
        text = f"""(float[N,32] x, bool[N,32] ok) => ({output}) {{
            {product} shifted = Add(scores, offset) {MASKINGS[self.masking]} {ending} }}"""
        return parse(text, w=weights, offset=self.offset, fill=self.fill, zero=0.0, three=[3])

    def judged(self, weights, batch):
        feeds = [{"x": self.x[at : at + batch], "ok": self.ok[at : at + batch]} for at in range(0, ROWS, batch)]
        models = self.model(self.weights, False), self.model(weights, True)
        try:
            return verify(*models, OptimizationConfig(provider="simulated"), samples=feeds)
        except VerificationError as error:
            return error.report


def random_case(seed):
    rng = np.random.default_rng(seed)
    ok = rng.random((ROWS, WIDTH)) < rng.uniform(0.3, 1, (ROWS, 1))
    ok[:, :6] = True
    return Case(
        masking=list(MASKINGS)[seed % 3],
        ending=list(ENDINGS)[seed % 4],
        fill=float(rng.choice([-1e3, -1e4, -5e4, -1e9, -np.inf])),
        offset=float(rng.choice([0, -68, 300, 600])),
        weights=(rng.standard_normal((WIDTH, WIDTH)) / WIDTH**0.5).astype(np.float32),
        x=rng.standard_normal((ROWS, WIDTH)).astype(np.float32),
        ok=ok,
    )


@pytest.mark.parametrize("seed", range(12))
def test_rounding_passes_in_every_batching_with_the_same_excuses(seed):
    case = random_case(seed)
    reports = [case.judged(case.weights, batch) for batch in (1, ROWS)]
    assert [report.failures for report in reports] == [[], []]
    assert reports[0].excused == reports[1].excused


@pytest.mark.parametrize("seed", range(24))
def test_scores_that_are_a_third_off_fail_in_every_batching(seed):
    case = random_case(seed)
    noise = np.random.default_rng(seed + 1000).standard_normal((WIDTH, WIDTH)) / WIDTH**0.5
    damaged = (case.weights + noise / 3).astype(np.float32)
    assert [case.judged(damaged, batch).verdict for batch in (1, 8)] == ["failed", "failed"]


@pytest.mark.parametrize("seed", [0, 4, 8, 12])
def test_one_lost_channel_gets_the_same_verdict_in_every_batching(seed):
    case = random_case(seed)
    case.offset, case.weights[:, 0] = 0.0, case.weights[:, 0] / 300
    damaged = case.weights * np.float32(np.arange(WIDTH) > 0)
    damaged[:, 0] = -8 * case.weights[:, 0]
    assert {case.judged(damaged, batch).verdict for batch in (1, 3, ROWS)} == {"failed"}
