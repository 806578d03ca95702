"""After a selection near ties are excused, and nothing else is."""

import numpy as np
import pytest

from onnx_fp16 import OptimizationConfig, VerificationError, verify
from tests.kit import matrix, normal, parse

SELECTIONS = {
    "TopK": "best, order = TopK(scores, hundred) y = Gather(boxes, order)",
    "ArgMax": "pairs = Reshape(scores, tens) order = ArgMax<axis=1, keepdims=0>(pairs) y = Gather(boxes, order)",
    "NonZero": "over = Greater(scores, middle) at = NonZero(over) order = Squeeze(at, zero) y = Gather(boxes, order)",
    "NonMaxSuppression": """b = Unsqueeze(boxes, zero) s = Unsqueeze(scores, leading)
        picked = NonMaxSuppression(b, s, hundred, middle) order = Gather<axis=1>(picked, two) y = Gather(boxes, order)""",
}
_CORNERS = np.random.default_rng(0).uniform(0, 600, (3000, 2))
BOXES = np.concatenate([_CORNERS, _CORNERS + 20], axis=1).astype(np.float32)
# Many scores lie closer together than fp16 can tell.
FEED = {"x": np.repeat(normal(600, 48), 5, axis=0) + normal(3000, 48, scale=1e-4), "anchors": BOXES}
FEED["x"][::7] *= 1e-4


def detector(selection, weights=None, stretch=1.0):
    text = f"""(float[3000,48] x, float[3000,4] anchors) => (float[?,4] y) {{
        logits = MatMul(x, w) scores = Sigmoid(logits) boxes = Mul(anchors, stretch) {SELECTIONS[selection]} }}"""
    values = {"hundred": [100], "tens": [-1, 10], "middle": [0.5], "zero": [0], "leading": [0, 1], "two": 2}
    return parse(text, w=matrix(48, 1)[:, 0] if weights is None else weights, stretch=stretch, **values)


@pytest.mark.parametrize("selection", SELECTIONS)
def test_near_ties_pass_without_repair(convert, selection):
    _, report = convert(detector(selection), FEED, repair=False, probes=False)
    assert "near tie" in {excuse.kind for excuse in report.excused}
    assert (report.fp16_flop_share, report.error < 1e-3) == (1, True)


@pytest.mark.parametrize("selection", SELECTIONS)
@pytest.mark.parametrize("damage", [{"weights": matrix(48, 1)[:, 0] + normal(48, scale=0.03)}, {"stretch": 1.03}])
def test_wrong_scores_and_wrong_boxes_still_fail(convert, selection, damage):
    candidate, _ = convert(detector(selection, **damage), verify=False)
    with pytest.raises(VerificationError):
        verify(detector(selection), candidate, OptimizationConfig(provider="simulated"), samples=FEED)
