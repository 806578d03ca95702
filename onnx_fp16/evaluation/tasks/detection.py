"""Object detection, scored by matching fp16's boxes to fp32's, and by COCO's mean average precision."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np

from onnx_fp16.errors import InputError
from onnx_fp16.evaluation.boxes.drawing import drawn
from onnx_fp16.evaluation.boxes.objects import CONFIDENT, Objects, matched_overlaps
from onnx_fp16.evaluation.data import single_rows, yolo
from onnx_fp16.evaluation.data.coco import Annotations, CocoAnnotations, Found
from onnx_fp16.evaluation.data.images import images_in
from onnx_fp16.evaluation.metrics.base import Mean, Metric, Needs
from onnx_fp16.evaluation.model_pair import Graphs
from onnx_fp16.evaluation.result import WorstImage
from onnx_fp16.evaluation.rows import Record
from onnx_fp16.evaluation.subject import Subject
from onnx_fp16.evaluation.tasks.base import Case, RowByRow, feed_for, path_of
from onnx_fp16.libraries import explained, require
from onnx_fp16.samples.file_feeds import filled_up
from onnx_fp16.samples.readers.images import read_image
from onnx_fp16.samples.readers.npz import npz_files
from onnx_fp16.samples.recipes.pictures import Placement, has_channels_last

_LARGEST_SHARE = 2  # Boxes that as a rule end before this are in shares of the input, and not in pixels.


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
    annotations: Annotations | None = None
    _worst: tuple[float, Case, Mapping[str, Objects]] | None = None

    @classmethod
    def suits(cls, subject: Subject, data: Any) -> bool:
        return (_is_from_transformers(subject) and _images_folder(data) is not None) or subject.box_layout is not None

    def usual_output(self) -> str:
        self._layout = None if _is_from_transformers(self.subject) else self.subject.box_layout
        if self._layout is None and not _is_from_transformers(self.subject):
            raise InputError(
                f"The outputs of {self.subject.name} hold no boxes in a layout that is known: [N, 4 + C, A], "
                "[N, A, 5 + C], [N, K, 6], or separate boxes, scores and labels."
            )
        return self._layout.output if self._layout else "pred_boxes"

    def read(self, data: Any) -> list[Case]:
        if self._layout:
            self.notes.append(
                f"{self.output!r} was read as {self._layout.description}. Masks and keypoints are not scored."
            )
        self.notes.append(f"Boxes with a score of {CONFIDENT} or more are matched and listed.")
        folder = _images_folder(data)
        if folder is None and self._layout is None:
            raise InputError(
                "This detector is evaluated on a folder of images, with COCO or YOLO labels if you have them."
            )
        if folder is None:
            return [Case(place, given) for place, given, _ in single_rows(data, self.subject, self.options)]
        images, stated = images_in(folder, "**/*"), self.subject.recipes.ultralytics
        self.annotations = CocoAnnotations.find(folder, self.subject.class_names)
        if not self.annotations and (
            labels := yolo.as_coco(images, self.subject.class_names, stated.keypoint_values if stated else 0)
        ):
            self.annotations = Annotations(folder, labels, dict(enumerate(images)))
        by_id = self.annotations.files.items() if self.annotations else ((None, file) for file in images)
        return [Case(file.relative_to(folder).as_posix(), file, number) for number, file in by_id]

    def answer(self, graphs: Graphs, case: Case) -> Objects:
        if self._layout is None:
            return self._through_the_processor(graphs, case.given)
        if not isinstance(case.given, Path):
            feed, row = case.given
            return self._layout.objects(graphs.model(feed), row)
        values, placement = self.subject.recipes.image(case.given)
        feed = filled_up(feed_for(self.subject, values), self.subject.interface)
        objects, size = self._layout.objects(graphs.model(feed), 0), read_image(case.given).size
        spec = self.subject.recipes.image_input
        if spec is None:
            return objects
        height, width = feed[spec.name].shape[-3:-1] if has_channels_last(spec) else feed[spec.name].shape[-2:]
        if placement is None and case.label is not None and (width, height) != size:
            raise InputError(
                f"Nothing says where {case.place} lies in the input, so its boxes cannot be held against labels. "
                "Give --preprocess yolo or unit, or evaluate on images without labels."
            )
        if len(objects.boxes) and np.median(objects.boxes[:, 2:]) < _LARGEST_SHARE:
            objects = Objects(objects.boxes * [width, height, width, height], objects.classes, objects.scores)
        return objects.in_image(placement or Placement((width / size[0], height / size[1]), (0, 0)), size)

    def _through_the_processor(self, graphs: Graphs, file: Path) -> Objects:
        """The model's own image processor knows how its scores and boxes are meant."""
        require("Evaluating a detector from transformers", "torch")
        import torch

        image, processor = read_image(file), self.preprocessor("image")
        outputs = graphs.model(feed_for(self.subject, processor.images([image])))
        tensors = SimpleNamespace(**{name: torch.tensor(np.asarray(v, np.float32)) for name, v in outputs.items()})
        with explained(f"The image processor of {self.subject.name} could not read the boxes"):
            (found,) = processor.image_processor.post_process_object_detection(
                tensors, threshold=0.0, target_sizes=[(image.height, image.width)]
            )
        return Objects(*(found[name].numpy() for name in ("boxes", "labels", "scores")))

    def records(self, case: Case, answers: Mapping[str, Objects], metrics: Sequence[Metric]) -> list[Record]:
        if len(answers) > 1 and isinstance(case.given, Path):
            own, other = (answer.confident for answer in answers.values())
            mismatch = len(own.boxes) + len(other.boxes) - 2 * sum(matched_overlaps(own, other))
            if self._worst is None or mismatch > self._worst[0]:
                self._worst = mismatch, case, answers
        return super().records(case, answers, metrics)

    def worst_image(self) -> WorstImage | None:
        if self._worst is None:
            return None
        _, case, answers = self._worst
        names = self.subject.class_names
        return WorstImage(
            case.place, {name: drawn(case.given, found.confident, names) for name, found in answers.items()}
        )

    def shown(self, answer: Objects) -> str:
        names = Counter(self.subject.class_names.get(n, f"class {n}") for n in answer.confident.classes.tolist())
        return ", ".join(f"{count} {name}" for name, count in sorted(names.items())) or "nothing"

    def differs(self, answer: Objects, baseline: Objects) -> bool:
        own, other = answer.confident, baseline.confident
        return len(matched_overlaps(own, other)) < max(len(own.boxes), len(other.boxes))


def _is_from_transformers(subject: Subject) -> bool:
    return {"logits", "pred_boxes"} <= set(subject.interface.outputs)


def _images_folder(data: Any) -> Path | None:
    path = path_of(data)
    return path if path and path.is_dir() and not npz_files(path) else None
