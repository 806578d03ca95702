"""The usual ways in which a detector's outputs hold its boxes, and telling which of them a model has."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from onnx_fp16.evaluation.boxes.objects import Objects, suppressed
from onnx_fp16.graph.io import has_word
from onnx_fp16.interface import Interface
from onnx_fp16.interface.roles import Role
from onnx_fp16.runtime.feeds import Outputs
from onnx_fp16.samples.recipes.ultralytics import Ultralytics

_ROUNDING = 1e-3  # A Sigmoid may come out a little beyond its range.
_BOX_WORDS = ("box", "boxes", "bbox", "bboxes", "dets")


class Layout(Protocol):
    @property
    def output(self) -> str:
        """The one that has the boxes."""

    @property
    def description(self) -> str: ...

    def objects(self, outputs: Outputs, row: int) -> Objects:
        """Those of one image of the batch."""


@dataclass(frozen=True)
class Anchors:
    """Each anchor has a centre, a size, perhaps an objectness, and a score for each class."""

    output: str
    anchors_come_last: bool
    has_objectness: bool
    classes: int

    @property
    def description(self) -> str:
        channels = f"{4 + self.has_objectness} + {self.classes}"
        return f"[N, {channels}, A]" if self.anchors_come_last else f"[N, A, {channels}]"

    def objects(self, outputs: Outputs, row: int) -> Objects:
        table = np.asarray(outputs[self.output][row], np.float32)
        table = table.T if self.anchors_come_last else table
        centres, sizes, first = table[:, :2], table[:, 2:4], 4 + self.has_objectness
        scores = table[:, first : first + self.classes] * (table[:, 4:5] if self.has_objectness else 1)
        return suppressed(np.hstack([centres - sizes / 2, centres + sizes / 2]), scores)


@dataclass(frozen=True)
class EndToEnd:
    """Each object has its corners, its score and its class."""

    output: str
    description = "[N, K, 6]"

    def objects(self, outputs: Outputs, row: int) -> Objects:
        table = np.asarray(outputs[self.output][row], np.float32)
        table = table[np.isfinite(table[:, :6]).all(axis=1) & (table[:, 4] > 0)]
        return Objects(table[:, :4], table[:, 5].astype(np.int64), table[:, 4])


@dataclass(frozen=True)
class Separate:
    """Corners, scores and labels are outputs of their own. Without labels, there may be a score for each class."""

    output: str
    scores: str | None
    """None if the score follows the corners."""
    labels: str | None
    count: str | None
    description = "separate boxes, scores and labels"

    def objects(self, outputs: Outputs, row: int) -> Objects:
        has_batch = outputs[self.output].ndim == 3

        def own(name: str) -> np.ndarray:
            return np.asarray(outputs[name][row] if has_batch else outputs[name], np.float32)

        boxes = own(self.output)[:, :4]
        scores = own(self.scores) if self.scores else own(self.output)[:, 4]
        if self.labels is None:
            by_class = scores if scores.ndim > 1 else scores[:, None]
            return suppressed(boxes, by_class if len(by_class) == len(boxes) else by_class.T)
        found = Objects(boxes, own(self.labels).ravel().astype(np.int64), scores.ravel())
        found = found.taken(slice(int(outputs[self.count].ravel()[row]) if self.count else None))
        return found.taken(np.isfinite(found.boxes).all(axis=1) & (found.scores > 0))


def may_hold_boxes(interface: Interface) -> bool:
    """What the declared shapes can tell without a run."""
    reads_tokens = any(spec.role is Role.IDS for spec in interface.tensors.values())
    fits = (not shape or len(shape) == 3 or shape[-1] == 4 for shape in interface.outputs.values())
    return not reads_tokens and any(fits)


def find_layout(outputs: Outputs, stated: Ultralytics | None) -> Layout | None:
    """From what the model gives for any input."""
    arrays = {name: value for name, value in outputs.items() if isinstance(value, np.ndarray)}
    if separate := _separate(arrays):
        return separate
    name = next((name for name, array in arrays.items() if array.ndim == 3 and array.dtype.kind == "f"), None)
    if name is None or min(arrays[name].shape[1:]) < 5 or not len(arrays[name]):
        return None
    table = arrays[name][0].astype(np.float32)
    # A segmenter also returns the prototypes of its masks, and each box has a weight for each of them.
    masks = next((array.shape[1] for array in arrays.values() if array.ndim == 4), 0)
    if _is_end_to_end(table) and (stated or table.shape[1] in (6, 6 + masks) or table[:, 4].any()):
        return EndToEnd(name)
    for anchors_come_last in (True, False) if table.shape[0] <= table.shape[1] else (False, True):
        if found := _anchors(name, table.T if anchors_come_last else table, anchors_come_last, masks, stated):
            return found
    return None


def _are_scores(values: np.ndarray) -> np.ndarray:
    """For each column."""
    return np.asarray(((values >= -_ROUNDING) & (values <= 1 + _ROUNDING)).all(axis=0))


def _is_end_to_end(table: np.ndarray) -> bool:
    if table.shape[1] < 6 or not _are_scores(table[:, 4]):
        return False
    is_sorted = bool((np.diff(table[:, 4]) <= 0).all())
    return bool((table[:, 5] == np.abs(np.round(table[:, 5]))).all()) and (is_sorted or table.shape[1] == 6)


def _anchors(name: str, table: np.ndarray, come_last: bool, masks: int, stated: Ultralytics | None) -> Anchors | None:
    """`table` has a row for each anchor."""
    is_score, width = _are_scores(table), table.shape[1]
    if stated:
        classes = len(stated.class_names)
        spare = width - 4 - classes - masks - stated.keypoint_values
        return Anchors(name, come_last, bool(spare), classes) if spare in (0, 1) else None
    run = int(np.append(is_score[4 : width - masks if width > 4 + masks else width], False).argmin())
    has_pixels = not is_score[:4].any() and (table[:, 2:4] >= 0).all()
    has_objectness = not come_last and run > 1
    return Anchors(name, come_last, has_objectness, run - has_objectness) if run and has_pixels else None


def _separate(arrays: Mapping[str, np.ndarray]) -> Separate | None:
    """The boxes are the output with four columns, and the others have an entry for each box."""
    floats = {name: array for name, array in arrays.items() if array.dtype.kind == "f"}
    corners = [name for name, array in floats.items() if array.ndim in (2, 3) and array.shape[-1] in (4, 5)]
    named = [name for name in corners if has_word(name, *_BOX_WORDS)]
    name = next(iter(named or [each for each in corners if floats[each].shape[-1] == 4]), None)
    if name is None:
        return None
    entries, others = arrays[name].shape[:-1], {key: value for key, value in arrays.items() if key != name}
    one_each = {key: value for key, value in others.items() if value.shape in (entries, (*entries, 1))}
    labels = next(
        (key for key in one_each if key not in floats or has_word(key, "label", "labels", "class", "classes")), None
    )
    fitting = (
        key
        for key, value in others.items()
        if key in floats
        and key != labels
        and (key in one_each or (not labels and value.ndim == 3 and entries[-1] in value.shape[1:]))
    )
    scores = next((key for key in fitting if _are_scores(arrays[key].ravel())), None)
    count = next(
        (key for key, value in others.items() if key not in floats and key != labels and value.size == entries[0]), None
    )
    has_scores = scores is not None or arrays[name].shape[-1] == 5
    is_certain = bool(named) or (labels is not None and not _are_scores(arrays[name].ravel()))
    return Separate(name, scores, labels, count) if has_scores and is_certain else None
