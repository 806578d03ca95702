"""Whether a candidate's NonMaxSuppression result is one that the reference nearly gave.

Suppression is a chain of decisions, so one near tie can change much of what follows. Therefore the candidate's result
is not compared with the reference's. It is checked against the operator's definition, on the reference's own boxes
and scores, with a little slack in each comparison:

1. The kept boxes are in descending order of score, and above the score threshold.
2. No two kept boxes overlap by more than the IoU threshold.
3. Every other box is below the score threshold, or overlaps a kept box with a higher score, or came after the limit.

Overlaps are ratios, so shifting the boxes of each class apart, as YOLO does, gives no slack.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Suppression:
    """The settings of one NonMaxSuppression node."""

    limit: int
    iou_threshold: float
    score_threshold: float = -math.inf
    has_centres: bool = False

    def slack(self, boxes: np.ndarray, scores: np.ndarray, heights: np.ndarray, kept: np.ndarray) -> float:
        """The least slack with which keeping these boxes of one class, in this order, meets the definition.

        It is a share of the height for scores, and a difference in IoU for overlaps.
        """
        if len(kept) > self.limit or len(set(kept.tolist())) < len(kept):
            return math.inf
        corners = self._corners(boxes.astype(np.float64))
        above_threshold = (scores - self.score_threshold) / heights
        best_later = np.maximum.accumulate(scores[kept][::-1])[::-1]
        out_of_order = (best_later - scores[kept]) / heights[kept]
        overlaps = np.triu(iou(corners[kept], corners[kept]) - self.iou_threshold, 1)

        is_dropped = scores > self.score_threshold
        is_dropped[kept] = False
        (dropped,) = np.nonzero(is_dropped)
        # For each dropped box, the least slack that any one reason for dropping it needs.
        unexplained = above_threshold[dropped]
        if len(kept) == self.limit:
            unexplained = np.minimum(
                unexplained, (scores[dropped] - scores[kept].min(initial=np.inf)) / heights[dropped]
            )
        for box in kept:
            too_little_overlap = self.iou_threshold - iou(corners[[box]], corners[dropped])[0]
            too_high_a_score = (scores[dropped] - scores[box]) / heights[dropped]
            unexplained = np.minimum(unexplained, np.maximum(too_little_overlap, too_high_a_score))

        breaches = (-above_threshold[kept], out_of_order, overlaps, unexplained)
        return max(float(np.nan_to_num(each, nan=np.inf).max(initial=0)) for each in breaches)

    def _corners(self, boxes: np.ndarray) -> np.ndarray:
        """Each box as its lowest corner, then its highest."""
        first, second = boxes[:, :2], boxes[:, 2:]
        if self.has_centres:
            first, second = first - second / 2, first + second / 2
        return np.hstack([np.minimum(first, second), np.maximum(first, second)])


def iou(some: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Intersection over union, for each of `some` with each of `others`."""
    sides = np.minimum(some[:, None, 2:], others[:, 2:]) - np.maximum(some[:, None, :2], others[:, :2])
    shared = np.maximum(sides, 0).prod(-1)
    own_area, other_area = ((boxes[:, 2:] - boxes[:, :2]).prod(-1) for boxes in (some, others))
    return shared / np.maximum(own_area[:, None] + other_area - shared, 1e-300)
