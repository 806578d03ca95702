"""What a near tie is, and how many of them may be excused.

Two scores are a near tie if the gap between them is small beside their height. That is the smaller of two things: how
far they stand from the middle of their own line, and how large they are themselves. So neither an offset that a line
shares nor a few very far scores can make a gap look small.
"""

from __future__ import annotations

import numpy as np

from onnx_fp16.verification.compare.profile import FP32_NOISE

WIDEST_GAP = 2
"""In tolerances, as a share of the height. Each of the two scores may be off by one tolerance."""

_NARROW_GAP = 0.1  # In tolerances. By default that is one step of fp16, so no conversion could keep such scores apart.
_MANY = 1 / 3
_FEW = 8  # Up to this many changed choices in a row are never too many.


def heights(
    lines: np.ndarray, real: np.ndarray, best: np.ndarray, rival: np.ndarray, least_spread: np.ndarray | float = 0.0
) -> np.ndarray:
    """For each pair of a score and its rival. There are one or more pairs for each line."""
    scores = np.where(real | ~real.any(-1, keepdims=True), lines, np.nan).astype(np.float64)
    scores[np.isinf(scores)] = 0  # Only a line without any real score still has an infinity.
    middle = np.nanmedian(scores, axis=-1, keepdims=True)
    spread = np.maximum(np.nanmean(np.abs(scores - middle), axis=-1, keepdims=True), least_spread)
    in_the_line = np.maximum(np.abs(best - middle), spread)

    # Where a line reaches to both sides of zero, a score near zero is not small, but only in the middle.
    both_sides = np.minimum(np.nanmax(scores, -1, keepdims=True), -np.nanmin(scores, -1, keepdims=True))
    own_size = np.maximum(np.maximum(np.abs(best), np.abs(rival)), both_sides)
    noise = np.maximum(10 * FP32_NOISE * np.abs(best), 1e-30)
    return np.asarray(np.maximum(np.minimum(in_the_line, own_size), noise))


def crowding(gaps: np.ndarray, total: int) -> float:
    """The least tolerance at which these changes, among the `total` choices of one row, are not too many.

    Many excuses are a failure, whatever each is alone.
    """
    allowed = max(int(_MANY * total), _FEW)
    return float(np.sort(gaps)[::-1][allowed]) / _NARROW_GAP if len(gaps) > allowed else 0.0
