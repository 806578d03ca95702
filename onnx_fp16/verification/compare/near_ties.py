"""What a near tie is, and how many of them may be excused.

Two scores are a near tie if the gap between them is small beside their height: how far they stand from the middle
of their own row's real scores. So an offset that a row shares makes no difference, and nor does a fill in any row.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from onnx_fp16.verification.compare.profile import FP32_NOISE

WIDEST_GAP = 4
"""A near tie has a gap of at most this many tolerances, as a share of its height."""

_NARROW_GAP = 0.1  # In tolerances. By default that is one step of fp16, so no conversion could keep such scores apart.
_MANY = 1 / 3
_FEW = 8  # Up to this many changed choices are never too many.


def heights(rows: np.ndarray, real: np.ndarray, contested: np.ndarray) -> np.ndarray:
    """The height of each contested score. `contested` has one or more scores for each row.

    It is the score's distance from the row's median, and at least the mean distance of all its real scores.
    """
    scores = np.where(real | ~real.any(-1, keepdims=True), rows, np.nan).astype(np.float64)
    scores[np.isinf(scores)] = 0  # Only a row without any real score still has an infinity.
    middle = np.nanmedian(scores, axis=-1, keepdims=True)
    spread = np.nanmean(np.abs(scores - middle), axis=-1, keepdims=True)
    noise = 10 * FP32_NOISE * np.abs(contested)
    return np.maximum(np.maximum(np.abs(contested - middle), spread), np.maximum(noise, 1e-30))


@dataclass
class ChangedChoices:
    """The choices that a candidate made otherwise than the reference, pooled over the samples."""

    total: int = 0
    """All choices, changed or not."""
    _gaps: list[np.ndarray] = field(default_factory=list)

    def add(self, total: int, relative_gaps: np.ndarray) -> None:
        """Each gap is a share of its height."""
        self.total += total
        self._gaps.append(np.ravel(relative_gaps))

    @property
    def gaps(self) -> np.ndarray:
        """The widest first."""
        return np.sort(np.concatenate([np.zeros(0), *self._gaps]))[::-1]

    def tolerance_for_their_number(self) -> float:
        """The least tolerance at which they are not too many. Many excuses are a failure, whatever each is alone."""
        gaps, allowed = self.gaps, max(int(_MANY * self.total), _FEW)
        return float(gaps[allowed]) / _NARROW_GAP if len(gaps) > allowed else 0.0
