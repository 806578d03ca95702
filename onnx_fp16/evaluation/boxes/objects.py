"""The objects that a detector finds in one image."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnx_fp16.samples.recipes.pictures import Placement
from onnx_fp16.verification.compare.suppression import iou

CONFIDENT = 0.5

_SAME_OBJECT = 0.5  # The least intersection over union.
# These are the settings with which YOLO's mean average precision is usually given.
_LEAST_SCORE, _SUPPRESSED_ABOVE, _MOST_OBJECTS, _MOST_CANDIDATES = 0.001, 0.7, 300, 30_000


@dataclass(frozen=True)
class Objects:
    boxes: np.ndarray
    """Left, top, right and bottom, in pixels."""
    classes: np.ndarray
    scores: np.ndarray

    def taken(self, which: Any) -> Objects:
        return Objects(self.boxes[which], self.classes[which], self.scores[which])

    @property
    def confident(self) -> Objects:
        return self.taken(self.scores >= CONFIDENT)

    def in_image(self, placement: Placement, size: tuple[int, int]) -> Objects:
        """From the pixels of the model's input to those of an image of this width and height."""
        boxes = (self.boxes - np.tile(placement.offset, 2)) / np.tile(placement.scale, 2)
        return replace(self, boxes=np.clip(boxes, 0, np.tile(size, 2)))


def suppressed(boxes: np.ndarray, scores: np.ndarray) -> Objects:
    """From a score for each box and class, the best objects, without those that a better one of their class covers."""
    anchors, classes = np.nonzero((scores > _LEAST_SCORE) & np.isfinite(boxes).all(axis=1, keepdims=True))
    found = Objects(boxes[anchors].astype(np.float64), classes, scores[anchors, classes])
    waiting = np.argsort(-found.scores, kind="stable")[:_MOST_CANDIDATES]
    kept: list[int] = []
    while len(waiting) and len(kept) < _MOST_OBJECTS:
        best, waiting = waiting[0], waiting[1:]
        kept.append(best)
        is_covered = found.classes[waiting] == found.classes[best]
        is_covered[is_covered] = iou(found.boxes[[best]], found.boxes[waiting[is_covered]])[0] > _SUPPRESSED_ABOVE
        waiting = waiting[~is_covered]
    return found.taken(np.array(kept, int))


def matched_overlaps(first: Objects, second: Objects) -> list[float]:
    """The intersection over union of each pair of boxes of one class. Those that overlap most are paired first."""
    overlaps = np.nan_to_num(iou(first.boxes.astype(np.float64), second.boxes.astype(np.float64)))
    overlaps *= first.classes[:, None] == second.classes[None]
    paired = []
    while overlaps.max(initial=0) >= _SAME_OBJECT:
        row, column = np.unravel_index(overlaps.argmax(), overlaps.shape)
        paired.append(float(overlaps[row, column]))
        overlaps[row], overlaps[:, column] = 0, 0
    return paired
