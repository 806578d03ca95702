"""Models whose answer is a picture: segmentation by mean IoU, and any other by PSNR."""

from abc import abstractmethod
from collections import Counter
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from onnx_fp16 import files
from onnx_fp16.errors import InputError
from onnx_fp16.evaluation.data import metadata, single_rows
from onnx_fp16.evaluation.data.images import images_in
from onnx_fp16.evaluation.metrics.base import Mean, Metric, Needs
from onnx_fp16.evaluation.model_pair import Graphs
from onnx_fp16.evaluation.subject import Subject
from onnx_fp16.evaluation.tasks.base import Case, RowByRow, feed_for, path_of
from onnx_fp16.libraries import explained, require
from onnx_fp16.samples.readers.images import read_image
from onnx_fp16.samples.readers.npz import npz_files
from onnx_fp16.verification.compare.measures import psnr

_COLUMNS = ("label", "mask", "target", "label_file_name", "mask_file_name", "target_file_name")
_UNLABELLED = 255
_CHANGED_PIXELS = 0.01
_CHANGED_DECIBELS = 40.0


class MeanIou(Metric):
    """The mean over the classes that occur, each counted over all pictures."""

    def __init__(self, task: Any, argument: str | None) -> None:
        super().__init__(task, argument)
        self._shared: Counter[int] = Counter()
        self._either: Counter[int] = Counter()

    def add(self, label: Any, answer: np.ndarray, baseline: np.ndarray) -> None:
        own, other = answer, baseline
        if self.needs is Needs.LABELS:
            mask = _mask(label)
            counted = (mask != _UNLABELLED) & (mask >= 0)
            own, other = answer[counted], mask[counted]
        self._shared += _pixels_by_class(own[own == other])
        self._either += _pixels_by_class(other) + _pixels_by_class(own[own != other])

    def value(self) -> float | None:
        shares = [self._shared[kind] / pixels for kind, pixels in self._either.items()]
        return float(np.mean(shares)) if shares else None


class MaskAgreement(MeanIou):
    needs = Needs.BASELINE


class Psnr(Mean):
    """Against the labels, or without them against fp32's picture, which then has no figure itself."""

    def __init__(self, task: Any, argument: str | None) -> None:
        super().__init__(task, argument)
        self.needs = Needs.LABELS if task.has_labels else Needs.BASELINE

    def figures(self, label: Any, answer: np.ndarray, baseline: np.ndarray) -> list[float]:
        if label is None:
            return [] if answer is baseline else [_decibels(answer, baseline)]
        return [_decibels(answer, _target(label, answer))]


class _PictureTask(RowByRow):
    """The data is a folder of images, perhaps with a metadata.csv that names a label image for each, or feeds."""

    def usual_output(self) -> str:
        outputs = self.subject.interface.outputs
        return "logits" if "logits" in outputs else next(iter(outputs))

    def read(self, data: Any) -> list[Case]:
        folder, named = path_of(data), self.options.columns.label
        if folder is None or not folder.is_dir() or npz_files(folder):
            return [Case(*row) for row in single_rows(data, self.subject, self.options)]
        if not metadata.find(folder):
            return [Case(file.relative_to(folder).as_posix(), file) for file in images_in(folder, "**/*")]
        rows = metadata.rows(folder, [named] if named else _COLUMNS)
        return [Case(row.name, row.file, metadata.file_in(folder, row.value, row.name)) for row in rows]

    def answer(self, graphs: Graphs, case: Case) -> np.ndarray:
        feed, row = (self.subject.recipes.image(case.given)[0], 0) if isinstance(case.given, Path) else case.given
        values = np.asarray(graphs.model(feed_for(self.subject, feed))[self.output][row], np.float32)
        if values.ndim not in (2, 3):
            raise InputError(f"The output {self.output!r} is no picture. Choose another with --output-name.")
        return self.picture(values if values.ndim == 3 else values[None], case)

    @abstractmethod
    def picture(self, values: np.ndarray, case: Case) -> np.ndarray:
        """The answer for an output of [channels, height, width]."""

    @staticmethod
    def gives_picture(subject: Subject) -> bool:
        takes = subject.interface.main
        first = subject.interface.outputs.get("logits") or next(iter(subject.interface.outputs.values())) or ()
        has_area = len(first) == 4 and tuple(first[2:]) != (1, 1)
        return (
            takes is not None and len(takes.shape) == 4 and (has_area or "predicted_depth" in subject.interface.outputs)
        )


class Segmentation(_PictureTask):
    metrics: ClassVar = {"miou": MeanIou, "mask_agreement": MaskAgreement}

    @classmethod
    def suits(cls, subject: Subject, data: Any) -> bool:
        return cls.gives_picture(subject) and "logits" in subject.interface.outputs

    def picture(self, values: np.ndarray, case: Case) -> np.ndarray:
        """The class of each pixel, at the size of the label if there is one."""
        if len(values) == 1:  # One score decides between two classes.
            is_probability = self.output in self.subject.interface.probabilities
            values = np.concatenate([np.full_like(values, 0.5 * is_probability), values])
        if case.label is not None and (size := _mask(case.label).shape) != values.shape[1:]:
            require("Scaling masks", "scipy")
            from scipy.ndimage import zoom

            factors = np.divide(size, values.shape[1:])
            values = np.stack([zoom(plane, factors, order=1, mode="nearest", grid_mode=True) for plane in values])
        return np.where(np.isfinite(values.max(0)), values.argmax(0), -1).astype(np.int16)

    def shown(self, answer: np.ndarray) -> str:
        largest = _pixels_by_class(answer).most_common(3)
        return ", ".join(f"{n / answer.size:.0%} {self.subject.class_names.get(kind, kind)}" for kind, n in largest)

    def differs(self, answer: np.ndarray, baseline: np.ndarray) -> bool:
        return bool(np.mean(answer != baseline) > _CHANGED_PIXELS)


class Restoration(_PictureTask):
    metrics: ClassVar = {"psnr": Psnr}

    @classmethod
    def suits(cls, subject: Subject, data: Any) -> bool:
        return cls.gives_picture(subject)

    def picture(self, values: np.ndarray, case: Case) -> np.ndarray:
        return values

    def shown(self, answer: np.ndarray) -> str:
        return f"values from {answer.min():.4g} to {answer.max():.4g}"

    def differs(self, answer: np.ndarray, baseline: np.ndarray) -> bool:
        return _decibels(answer, baseline) < _CHANGED_DECIBELS


def _pixels_by_class(classes: np.ndarray) -> Counter[int]:
    kinds, counts = np.unique(classes, return_counts=True)
    return Counter(dict(zip(kinds.tolist(), counts.tolist(), strict=True)))


def _mask(given: Any) -> np.ndarray:
    label = given
    if isinstance(label, Path):
        from PIL import Image

        files.note_read(label)
        with explained(f"{label} could not be read as an image"), Image.open(label) as image:
            label = np.asarray(image)
    if np.ndim(label) != 2 or label.dtype.kind not in "iub":
        raise InputError(f"{_name_of(given)} must hold one class number for each pixel, as a grey PNG does.")
    return label.astype(np.int64)


def _target(given: Any, answer: np.ndarray) -> np.ndarray:
    """A label image has values from 0 to 1."""
    label = given
    if isinstance(label, Path):
        image = read_image(label).convert("L" if len(answer) == 1 else "RGB")
        label = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1) / 255
    if np.squeeze(label).shape != np.squeeze(answer).shape:
        raise InputError(f"{_name_of(given)} has shape {list(np.shape(label))}, not {list(answer.shape)}.")
    return np.reshape(label, answer.shape).astype(np.float64)


def _name_of(label: Any) -> str:
    return f"The label {label}" if isinstance(label, Path) else "Each label"


def _decibels(actual: np.ndarray, expected: np.ndarray) -> float:
    """The peak is 1 for a picture with values from about 0 to 1, and otherwise the range of its values."""
    is_unit = expected.min() > -0.25 and 0.25 < expected.max() < 1.25
    return psnr(actual, expected, 1.0 if is_unit else float(np.ptp(expected)) or 1.0)
