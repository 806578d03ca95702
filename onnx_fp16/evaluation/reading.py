"""Reads a model's output as class scores or as embeddings, and lines the labels up with it."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from onnx_fp16.errors import InputError, suggestion, warn
from onnx_fp16.evaluation.classes import Classes
from onnx_fp16.evaluation.data.batch import Batch, Data
from onnx_fp16.evaluation.padding.fill import IGNORED
from onnx_fp16.evaluation.subject import Subject
from onnx_fp16.graph.io import has_word
from onnx_fp16.interface.roles import Role
from onnx_fp16.runtime.feeds import Outputs, arrays
from onnx_fp16.verification.compare.measures import log_softmax

NO_CLASS = -1
"""Predicted where the scores are NaN or infinite. It equals no label."""

_SCORES = ("^logits$", "logit", "prob", "score")
_EMBEDDINGS = ("^sentence_embedding$", "^(?!token).*embed", "^last_hidden_state$", "embed|hidden|pool|feature")
_SUM_TOLERANCE = 0.02  # Soft labels are often rounded.


class Reading:
    """Decided once, from the first batch."""

    def __init__(
        self, subject: Subject, data: Data, first: Batch, outputs: Outputs, name: str | None, for_embeddings: bool
    ) -> None:
        self.subject, self._data = subject, data
        self.output = _choose(outputs, name, _EMBEDDINGS if for_embeddings else _SCORES + _EMBEDDINGS)
        self.is_probability = self.output in subject.interface.probabilities
        values = self.values(first, outputs)
        self.is_float = values.dtype.kind == "f"
        self.per_token = values.ndim > (2 if self.is_float else 1)
        self.width = max(values.shape[-1] if values.ndim > 1 else 1, 2) if self.is_float else None
        self.has_labels = first.labels is not None or first.soft_labels is not None
        numbers = _as_numbers(first.labels)
        self.has_label_for_each_value = numbers is not None and numbers.size == values.size
        self.is_one_number = self.is_float and values.size == len(values)
        are_measured = self.has_label_for_each_value and self.is_float and _are_measurements(numbers, values)
        self.has_soft_labels = first.soft_labels is not None or (
            self._is_soft(first.labels, values) and not are_measured
        )
        self.predicts_next = self._predicts_next(first, values)
        is_scores = self.is_probability or not self.is_float or _match(_SCORES, [self.output])
        self.is_regression = are_measured or (self.is_one_number and not is_scores and not self.has_labels)
        self.is_named_embedding = not is_scores and not self.is_one_number and bool(_match(_EMBEDDINGS, [self.output]))
        may_be_embedding = self.is_named_embedding or (not is_scores and not self.has_labels)
        self.is_embedding = may_be_embedding and not self.is_regression
        self.notes: list[str] = []
        if values.ndim == 3 and self.is_embedding:
            self.notes.append(f"{self.output!r} is averaged over its tokens.")

    @cached_property
    def classes(self) -> Classes:
        return Classes(self.width, self.subject.class_names, self._data.class_order)

    @property
    def is_language_model(self) -> bool:
        """Known to be causal, where `predicts_next` only says that it may be."""
        roles = {spec.role for spec in self.subject.interface.tensors.values()}
        return self.predicts_next and (
            self.has_labels
            or bool(roles & {Role.CACHE, Role.POSITIONS})
            or bool(re.search("CausalLM|LMHead", str(self.subject.settings.get("architectures"))))
        )

    def values(self, batch: Batch, outputs: Outputs) -> np.ndarray:
        """The output, with the batch's rows first."""
        found = list(arrays(outputs[self.output]))
        values, interface = found[0] if len(found) == 1 else np.zeros(()), self.subject.interface
        declared = interface.outputs.get(self.output) or ()
        if interface.main and (axis := interface.batch_axis(interface.main)) is not None:
            name = interface.main.shape[axis]
            if isinstance(name, str) and name in declared and values.ndim == len(declared):
                values = np.moveaxis(values, declared.index(name), 0)
        if values.shape[:1] != (interface.fixed_rows or len(batch),):
            raise InputError(
                f"The output {self.output!r} has shape {list(values.shape)}, which is not one row for each of "
                f"{len(batch)} examples. Choose another with --output-name."
            )
        if values.ndim == 4 and values.shape[2:] == (1, 1):  # After global pooling.
            values = values[:, :, 0, 0]
        return values[: len(batch)]

    def targets(self, batch: Batch, values: np.ndarray) -> Targets:
        return Targets(self, batch, values.shape[1] if self.per_token else 1)

    def _is_soft(self, labels: np.ndarray | None, values: np.ndarray) -> bool:
        return labels is not None and labels.shape == values.shape and values.ndim > 1 and values.shape[-1] > 1

    def _predicts_next(self, batch: Batch, values: np.ndarray) -> bool:
        """Labels that repeat the ids are shifted by one, as transformers does; others are taken as they stand."""
        main = self.subject.interface.main
        if not main or main.role is not Role.IDS or values.ndim != 3 or not self.is_float or self.has_soft_labels:
            return False
        ids = batch.feed[main.name][: len(batch)]
        if ids.shape != values.shape[:2] or values.shape[2] < max(main.rows * 0.9, ids.max(initial=0) + 1):
            return False
        if batch.labels is not None and batch.labels.shape == ids.shape:
            return bool(((batch.labels == ids) | (batch.labels == IGNORED)).all())
        self.has_labels = False  # A label for each text says nothing about its tokens.
        return "MaskedLM" not in str(self.subject.settings.get("architectures"))


@dataclass
class Targets:
    """A position is a row, or a token that no mask excludes. Arrays have one entry for each."""

    reading: Reading
    batch: Batch
    length: int

    @cached_property
    def counted(self) -> np.ndarray:
        """By row and token."""
        rows = len(self.batch)
        for name, spec in self.reading.subject.interface.tensors.items() if self.reading.per_token else ():
            given = np.atleast_1d(self.batch.feed.get(name, ()))[:rows]
            if spec.role is Role.MASK and given.shape == (rows, self.length):
                is_added = given.dtype.kind == "f" and given.max() <= 0
                marks_padding = is_added or (not has_word(name, "attention") and not given[:, 0].any())
                return (given == 0) if marks_padding else (given != 0)
            if spec.role is Role.LENGTH and given.shape == (rows,) and given.max() <= self.length:
                return np.arange(self.length) < given[:, None]
        return np.ones((rows, self.length), bool)

    @cached_property
    def classes(self) -> np.ndarray:
        """`IGNORED` where there is none."""
        reading, labels = self.reading, self.batch.labels
        if reading.predicts_next:
            assert reading.subject.interface.main
            given = labels if reading.has_labels else self.batch.feed[reading.subject.interface.main.name]
            following = np.full(self.counted.shape, IGNORED)
            following[:, :-1] = np.where(self.counted, np.asarray(given)[: len(self.batch)], IGNORED)[:, 1:]
            return following[self.counted]
        if reading.has_soft_labels and (labels is None or self.batch.soft_labels is None):
            return np.where(self.soft.any(axis=1), self.soft.argmax(axis=1), IGNORED)
        labels = self._present(labels)
        if labels.size != self.counted.size:
            wanted = list(self.counted.shape) if reading.per_token else [len(self.batch)]
            raise InputError(
                f"{self.batch.places[0]}: the labels have shape {list(labels.shape)}, but {reading.output!r} "
                f"needs {wanted}. Choose another output with --output-name, or give a metric of your own."
            )
        labels = labels.reshape(self.counted.shape)
        return reading.classes.numbers(labels[self.counted], self._places())

    @cached_property
    def soft(self) -> np.ndarray:
        """Probabilities by position and class. All zero where there are none."""
        given = self._present(self.batch.labels if self.batch.soft_labels is None else self.batch.soft_labels)
        width = self.reading.width or 0
        if given.shape[-1] != width or given.size != self.counted.size * width:
            raise InputError(
                f"{self.batch.places[0]}: the soft labels have shape {list(given.shape)}, "
                f"but {self.reading.output!r} has {width} classes."
            )
        try:
            soft = given.reshape(*self.counted.shape, width)[self.counted].astype(np.float64)
        except (TypeError, ValueError):
            raise InputError(f"{self.batch.places[0]}: soft labels must be numbers.") from None
        sums = soft.sum(axis=1)
        valid = (soft >= 0).all(axis=1) & ((abs(sums - 1) <= _SUM_TOLERANCE) | ((sums == 0) & self.reading.per_token))
        if not valid.all():
            raise InputError(
                f"{self._places()[valid.argmin()]}: soft labels must be probabilities that sum to 1. Apply a softmax "
                "to a teacher's logits; for several true classes a row, give a metric of your own."
            )
        return soft / np.maximum(sums, _SUM_TOLERANCE)[:, None]

    @cached_property
    def numbers(self) -> np.ndarray:
        """By position and column."""
        numbers = _as_numbers(self._present(self.batch.labels))
        if numbers is None or not np.isfinite(numbers).all():
            raise InputError(f"{self.batch.places[0]}: a label of this batch is no finite number.")
        return numbers.reshape(*self.counted.shape, -1)[self.counted]

    def _places(self) -> list[str]:
        return [self.batch.places[row] for row in self.counted.nonzero()[0]]

    def _present(self, labels: np.ndarray | None) -> np.ndarray:
        if labels is None:
            raise InputError(f"{self.batch.places[0]}: has no labels, though the rows before it do.")
        return labels


@dataclass
class Answers:
    """What one model gave for a batch."""

    values: np.ndarray
    targets: Targets

    @cached_property
    def scores(self) -> np.ndarray:
        """By position and class."""
        counted, reading = self.targets.counted, self.targets.reading
        if not reading.is_float or self.values.ndim > 3:
            raise InputError(
                f"The output {reading.output!r} ({self.values.dtype.name}{list(self.values.shape)}) is not scores "
                "by row or token. Choose another with --output-name, or give a metric of your own."
            )
        scores = self.values.reshape(*counted.shape, -1)[counted].astype(np.float32, copy=False)
        if scores.shape[1] == 1:  # One score decides between two classes.
            return np.concatenate([1 - scores if reading.is_probability else np.zeros_like(scores), scores], axis=1)
        return scores

    @cached_property
    def predicted(self) -> np.ndarray:
        reading, counted = self.targets.reading, self.targets.counted
        if not reading.is_float:
            given = self.values.reshape(len(counted), counted.shape[1], -1)
            if given.shape[2] == 1:
                return reading.classes.numbers(given[counted][:, 0], [f"The output {reading.output!r}"] * counted.sum())
        return np.where(np.isfinite(self.scores.max(axis=1)), self.scores.argmax(axis=1), NO_CLASS)

    @cached_property
    def numbers(self) -> np.ndarray:
        """By position and column."""
        counted = self.targets.counted
        return self.values.reshape(*counted.shape, -1)[counted].astype(np.float64)

    @cached_property
    def log_probabilities(self) -> np.ndarray:
        return log_softmax(self.scores, self.targets.reading.is_probability)

    @cached_property
    def vectors(self) -> np.ndarray:
        """An embedding for each row. Tokens are averaged."""
        if not self.targets.reading.is_float:
            raise InputError(f"The output {self.targets.reading.output!r} holds no floats, so it is no embedding.")
        values = self.values.astype(np.float32)
        if values.ndim != 3:
            return values.reshape(len(values), -1)
        counted = self.targets.counted[..., None]
        return np.where(counted, values, 0).sum(axis=1) / np.maximum(counted.sum(axis=1), 1).astype(np.float32)

    @property
    def broken(self) -> np.ndarray:
        """For each row, whether it holds NaN or an overflow. Scores of minus infinity are masks."""
        counted = self.targets.counted
        if not self.targets.reading.is_float:
            return np.zeros(len(counted), bool)
        values = self.values.reshape(*counted.shape, -1)
        reading = self.targets.reading
        peaks = (abs(values) if reading.is_embedding or reading.is_regression else values).max(axis=2)
        return np.asarray((~np.isfinite(peaks) & counted).any(axis=1))


def _as_numbers(labels: np.ndarray | None) -> np.ndarray | None:
    with suppress(TypeError, ValueError):
        return None if labels is None else np.asarray(labels, np.float64)
    return None


def _are_measurements(labels: Any, values: np.ndarray) -> bool:
    """Whether labels with one number for each value are neither two classes nor probabilities."""
    if values.size == len(values) or values.shape[-1] == 1:
        return not np.isin(labels, (0, 1, IGNORED)).all()
    return bool(((labels < 0) | (labels > 1)).any())


def _match(patterns: tuple[str, ...], names: list[str]) -> str | None:
    return next((name for pattern in patterns for name in names if re.search(pattern, name, re.IGNORECASE)), None)


def _choose(outputs: Outputs, name: str | None, patterns: tuple[str, ...]) -> str:
    if name is not None:
        if name not in outputs:
            raise InputError(f"The model has no output {name!r}.{suggestion(name, outputs)}")
        return name
    floats = [key for key, value in outputs.items() if any(a.dtype.kind == "f" and a.ndim for a in arrays(value))]
    chosen = _match(patterns, floats) or (floats or list(outputs))[0]
    if len(floats) > 1 and not _match(patterns, floats):
        warn(f"Of the model's {len(outputs)} outputs, {chosen!r} is evaluated. --output-name chooses another.")
    return chosen
