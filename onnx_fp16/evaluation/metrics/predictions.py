"""Metrics of the class that a model chooses."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from onnx_fp16.evaluation.metrics.base import Mean, Metric, Needs
from onnx_fp16.evaluation.padding.fill import IGNORED
from onnx_fp16.evaluation.reading import NO_CLASS, Answers


class Accuracy(Mean):
    """`accuracy@K` counts a label among the K best."""

    takes_argument = True

    def figures(self, label: None, answers: Answers, baseline: Answers) -> np.ndarray:
        labels, best = answers.targets.classes, self.count(1)
        hits = answers.predicted == labels
        if best > 1:
            ranked = np.argsort(-answers.scores, axis=1, kind="stable")[:, :best]
            hits = (ranked == labels[:, None]).any(axis=1) & (answers.predicted != NO_CLASS)
        return hits[labels != IGNORED]


class Agreement(Mean):
    needs = Needs.BASELINE

    def figures(self, label: None, answers: Answers, baseline: Answers) -> np.ndarray:
        return answers.predicted == baseline.predicted


class F1(Metric):
    """The mean over the classes that are labelled or predicted. `f1@CLASS` is that of one."""

    takes_argument = True

    def __init__(self, task: Any, argument: str | None) -> None:
        super().__init__(task, argument)
        self._only = None if argument is None else task.reading.classes.number(argument, f"f1@{argument}")
        self._hits: Counter[int] = Counter()
        self._mentions: Counter[int] = Counter()

    def add(self, label: None, answers: Answers, baseline: Answers) -> None:
        known = answers.targets.classes != IGNORED
        labels, predicted = answers.targets.classes[known], answers.predicted[known]
        self._hits.update(labels[labels == predicted].tolist())
        self._mentions.update([*labels.tolist(), *predicted[predicted != NO_CLASS].tolist()])

    def value(self) -> float | None:
        classes = [each for each in self._mentions if self._only in (None, each)]
        return float(np.mean([2 * self._hits[each] / self._mentions[each] for each in classes])) if classes else None
