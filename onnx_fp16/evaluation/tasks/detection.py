"""Object detection, scored by matching fp16's boxes to fp32's, and by COCO's mean average precision."""

from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np

from onnx_fp16.errors import InputError
from onnx_fp16.evaluation.data.coco import Annotations, Found
from onnx_fp16.evaluation.data.images import images_in
from onnx_fp16.evaluation.metrics.base import Mean, Metric, Needs
from onnx_fp16.evaluation.model_pair import Graphs
from onnx_fp16.evaluation.subject import Subject
from onnx_fp16.evaluation.tasks.base import Case, RowByRow, feed_for, path_of
from onnx_fp16.libraries import explained, require
from onnx_fp16.samples.readers.images import read_image
from onnx_fp16.verification.compare.suppression import iou

_CONFIDENT = 0.5
_SAME_OBJECT = 0.5
"""The least intersection over union."""


@dataclass(frozen=True)
class Objects:
    boxes: np.ndarray
    """Left, top, right and bottom, in pixels."""
    classes: np.ndarray
    scores: np.ndarray

    @property
    def confident(self) -> "Objects":
        kept = self.scores >= _CONFIDENT
        return Objects(self.boxes[kept], self.classes[kept], self.scores[kept])


class MeanAveragePrecision(Metric):
    def __init__(self, task: Any, argument: str | None) -> None:
        super().__init__(task, argument)
        self._found: dict[Any, Found] = {}

    def add(self, label: Any, answer: Objects, baseline: Objects) -> None:
        self._found[label] = answer.boxes, answer.classes, answer.scores

    def value(self) -> float | None:
        return self.task.annotations.mean_average_precision(self._found)


class BoxAgreement(Mean):
    """The share of both precisions' confident boxes that have a match."""

    needs = Needs.BASELINE

    def figures(self, label: Any, answer: Objects, baseline: Objects) -> np.ndarray:
        own, other = answer.confident, baseline.confident
        return np.arange(len(own.boxes) + len(other.boxes)) < 2 * len(matched_overlaps(own, other))


class BoxOverlap(Mean):
    needs = Needs.BASELINE

    def figures(self, label: Any, answer: Objects, baseline: Objects) -> list[float]:
        return matched_overlaps(answer.confident, baseline.confident)


class Detection(RowByRow):
    metrics: ClassVar = {"map": MeanAveragePrecision, "box_agreement": BoxAgreement, "box_iou": BoxOverlap}
    output = "pred_boxes"

    @classmethod
    def suits(cls, subject: Subject, data: Any) -> bool:
        path = path_of(data)
        return {"logits", "pred_boxes"} <= set(subject.interface.outputs) and path is not None and path.is_dir()

    def read(self, data: Any) -> list[Case]:
        require("Evaluating a detector", "torch", "scipy", "pycocotools")
        folder = path_of(data)
        if folder is None or not folder.is_dir():
            raise InputError(
                "A detector is evaluated on a folder of images, with COCO labels in a .json if you have them."
            )
        self._images = self.preprocessor("image")
        self.annotations = Annotations.find(folder, self.subject.class_names)
        self.notes.append(f"Boxes with a score of {_CONFIDENT} or more are matched and listed.")
        if self.annotations:
            return [Case(file.relative_to(folder).as_posix(), file, n) for n, file in self.annotations.files.items()]
        return [Case(file.relative_to(folder).as_posix(), file) for file in images_in(folder, "**/*")]

    def answer(self, graphs: Graphs, case: Case) -> Objects:
        """The model's own image processor knows how its scores and boxes are meant."""
        import torch

        image = read_image(case.given)
        outputs = graphs.model(feed_for(self.subject, self._images.images([image])))
        tensors = SimpleNamespace(**{name: torch.tensor(np.asarray(v, np.float32)) for name, v in outputs.items()})
        with explained(f"The image processor of {self.subject.name} could not read the boxes"):
            (found,) = self._images.image_processor.post_process_object_detection(
                tensors, threshold=0.0, target_sizes=[(image.height, image.width)]
            )
        return Objects(*(found[name].numpy() for name in ("boxes", "labels", "scores")))

    def shown(self, answer: Objects) -> str:
        names = Counter(self.subject.class_names.get(n, f"class {n}") for n in answer.confident.classes.tolist())
        return ", ".join(f"{count} {name}" for name, count in sorted(names.items())) or "nothing"

    def differs(self, answer: Objects, baseline: Objects) -> bool:
        own, other = answer.confident, baseline.confident
        return len(matched_overlaps(own, other)) < max(len(own.boxes), len(other.boxes))


def matched_overlaps(first: Objects, second: Objects) -> list[float]:
    """The intersection over union of each pair of boxes of one class, in the pairing that overlaps most."""
    from scipy.optimize import linear_sum_assignment

    overlaps = np.nan_to_num(iou(first.boxes.astype(np.float64), second.boxes.astype(np.float64)))
    overlaps *= first.classes[:, None] == second.classes[None]
    paired = overlaps[linear_sum_assignment(overlaps, maximize=True)]
    return paired[paired >= _SAME_OBJECT].tolist()
