"""Decides, row by row, which of a selecting node's changed choices are near ties in the fp32 model's own scores."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from onnx_fp16.graph import walk
from onnx_fp16.graph.flow import Step
from onnx_fp16.graph.operators import COMPARISONS
from onnx_fp16.verification.compare.fills import Fills, find_fills
from onnx_fp16.verification.compare.near_ties import WIDEST_GAP, crowding, heights
from onnx_fp16.verification.compare.profile import Masks, is_mask, profile_of
from onnx_fp16.verification.compare.suppression import Suppression

THRESHOLDS = COMPARISONS - {"Equal"}

_FEWEST_FOR_A_SPREAD = 4  # With fewer real scores, a row has no spread but the gap that is in question.

Operands = list[np.ndarray | None]
"""What a selecting node reads in the fp32 model. An input that is left out is None."""


@dataclass(frozen=True)
class Scale:
    """What a node's scores are like over all samples."""

    fills: Fills
    typical_height: float
    """For scores that have no line to be measured against."""
    masks: Masks = ()


@dataclass(frozen=True)
class Accepted:
    choice: np.ndarray
    """The candidate's choice in the rows where it is a near tie, and the reference's own in the others."""
    total: int
    """How many choices the node makes."""
    changed: int
    """How many of them are the candidate's, and differ from the reference's."""
    crowding: float = 0.0
    """The least tolerance at which no row has too many that select another item, and do not only reorder."""


def scale_of(step: Step, runs: Sequence[Operands], masks_in_graph: Callable[[], Masks]) -> Scale:
    if step.op in THRESHOLDS:
        # A score's height is its distance from the threshold, and the median is what is typical.
        margins = [_margins(operands) for operands in runs]
        fills = find_fills(margins)
        real = np.concatenate([np.abs(each[fills.real(each)]) for each in margins])
        return Scale(fills, float(np.median(real)) if len(real) else 0.0)
    profile = profile_of(lambda: ((_score_rows(step, operands)[None], None) for operands in runs), masks_in_graph)
    return Scale(profile.fills, profile.line_spread, profile.masks)


def accept(
    step: Step, operands: Operands, own: np.ndarray, theirs: np.ndarray, scale: Scale, tolerance: float
) -> Accepted:
    """`own` is the reference's choice, and `theirs` is the candidate's."""
    widest = WIDEST_GAP * tolerance
    with np.errstate(all="ignore"):
        if step.op == "NonMaxSuppression":
            return _accept_boxes(step, operands, own, theirs, scale, widest)
        if own.shape != theirs.shape or not own.size:
            return Accepted(own, own.size, 0)
        if step.op in THRESHOLDS:
            return _accept_flags(operands, own, theirs, scale, widest)
        return _accept_indices(step, operands, own, theirs, scale, widest)


def _accept_flags(operands: Operands, own: np.ndarray, theirs: np.ndarray, scale: Scale, widest: float) -> Accepted:
    """For a threshold. One of zero has no size of its own to be near to."""
    left, right = (np.abs(np.asarray(side, np.float64)) for side in operands)
    height = np.where(left * right > 0, np.minimum(np.maximum(left, right), scale.typical_height), scale.typical_height)
    gaps = np.nan_to_num(np.abs(_margins(operands)) / height)
    is_tie = (own != theirs) & (gaps <= widest)
    selected = min(int(own.sum()), int((~own).sum())) + int(is_tie.sum())  # The rarer side is the selection.
    return Accepted(np.where(is_tie, theirs, own), selected, int(is_tie.sum()), crowding(gaps[is_tie], selected))


def _margins(operands: Operands) -> np.ndarray:
    left, right = (np.asarray(side, np.float64) for side in operands)
    with np.errstate(invalid="ignore"):
        return np.asarray(left - right)


def _axis(step: Step) -> int:
    return walk.attribute(step.node, "axis", -1 if step.op == "TopK" else 0)


def _score_rows(step: Step, operands: Operands) -> np.ndarray:
    """The scores, with the axis that the node chooses along as the last."""
    if step.op == "NonMaxSuppression":
        return np.asarray(operands[1])
    return np.moveaxis(np.asarray(operands[0]), _axis(step), -1)


def _heights(lines: np.ndarray, best: np.ndarray, rival: np.ndarray, scale: Scale) -> np.ndarray:
    """With the fills or without, whichever is less."""
    found = []
    for real in (scale.fills.real(lines), np.isfinite(lines)):
        has_few = real.sum(-1, keepdims=True) < _FEWEST_FOR_A_SPREAD
        found.append(heights(lines, real, best, rival, np.where(has_few, scale.typical_height, 0)))
    return np.asarray(np.minimum(*found))


def _accept_indices(
    step: Step, operands: Operands, own: np.ndarray, theirs: np.ndarray, scale: Scale, widest: float
) -> Accepted:
    """For TopK, ArgMax and ArgMin."""
    scores, axis = _score_rows(step, operands), _axis(step)
    accepted = own.copy()

    def in_rows(indices: np.ndarray) -> np.ndarray:
        """A view with the same leading axes as the scores."""
        if indices.ndim < scores.ndim:
            indices = np.expand_dims(indices, axis)
        return np.moveaxis(indices, axis, -1)[None]

    differs = (in_rows(own) != in_rows(theirs)).any(-1)
    rows, own_indices, their_indices = scores[None][differs], in_rows(own)[differs], in_rows(theirs)[differs]
    best, chosen = (np.take_along_axis(rows, at, -1).astype(np.float64) for at in (own_indices, their_indices))
    if not walk.attribute(step.node, "sorted", 1):
        order = np.argsort(chosen, -1)
        best, chosen = np.sort(best, -1), np.take_along_axis(chosen, order, -1)
        in_score_order = np.take_along_axis(their_indices, order, -1)
    else:
        in_score_order = their_indices

    gaps = np.abs(best - chosen) / _heights(rows, best, chosen, scale)
    are_masked = is_mask(best, scale.masks) & is_mask(chosen, scale.masks)
    gaps[(best == chosen) | are_masked] = 0  # Masked items have no order.
    is_tie = (gaps <= widest).all(-1)
    in_rows(accepted)[differs] = np.where(is_tie[:, None], their_indices, own_indices)

    is_own = np.zeros(rows.shape, bool)
    np.put_along_axis(is_own, own_indices, True, -1)
    is_new_item = ~np.take_along_axis(is_own, in_score_order, -1)
    changed = int((own_indices != their_indices)[is_tie].sum())
    by_line = (
        crowding(line[is_new], len(line)) for line, is_new in zip(gaps[is_tie], is_new_item[is_tie], strict=True)
    )
    return Accepted(accepted, own.size, changed, max(by_line, default=0.0))


def _accept_boxes(
    step: Step, operands: Operands, own: np.ndarray, theirs: np.ndarray, scale: Scale, widest: float
) -> Accepted:
    """Each row of a choice is a batch index, a class and a box. Each class of each image is decided alone."""
    boxes, scores = np.asarray(operands[0]), np.asarray(operands[1], np.float64)
    settings = [None if given is None else given.item() for given in operands[2:]]
    limit, iou_threshold, score_threshold = (*settings, None, None, None)[:3]
    suppression = Suppression(
        limit or 0,
        iou_threshold or 0.0,
        -math.inf if score_threshold is None else score_threshold,
        has_centres=bool(walk.attribute(step.node, "center_point_box")),
    )
    accepted, changed, crowded = [own[:0]], 0, 0.0
    for image, label in np.unique(np.vstack([own, theirs])[:, :2], axis=0):
        own_rows, their_rows = (rows[(rows[:, 0] == image) & (rows[:, 1] == label)] for rows in (own, theirs))
        kept, row = their_rows[:, 2], scores[image, label]
        if np.array_equal(own_rows, their_rows) or kept.max(initial=0) >= len(row):
            accepted.append(own_rows)
            continue
        slack = suppression.slack(boxes[image], row, _heights(row[None], row[None], row[None], scale)[0], kept)
        if slack > widest:
            accepted.append(own_rows)
            continue
        accepted.append(their_rows)
        other_boxes = max(len(np.setdiff1d(kept, own_rows[:, 2])), len(np.setdiff1d(own_rows[:, 2], kept)))
        moved = sum(one != other for one, other in zip(own_rows[:, 2], kept, strict=False))
        changed += max(other_boxes, moved)
        crowded = max(crowded, crowding(np.full(other_boxes, slack), max(len(own_rows), len(kept))))
    choice = np.vstack(accepted)
    return Accepted(choice, max(len(own), len(choice)), changed, crowded)
