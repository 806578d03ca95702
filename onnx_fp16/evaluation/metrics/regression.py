"""Metrics of the numbers that a model predicts. Without labels, they are held against fp32's."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from onnx_fp16.errors import InputError
from onnx_fp16.evaluation.metrics.base import Metric, Needs
from onnx_fp16.evaluation.reading import Answers


class _Residuals(Metric):
    higher_is_better, on_numbers = False, True

    def __init__(self, task: Any, argument: str | None) -> None:
        super().__init__(task, argument)
        reading = task.reading
        self.needs = Needs.LABELS if reading.has_labels and self.needs is Needs.LABELS else Needs.BASELINE
        if not reading.is_float or (self.needs is Needs.LABELS and not reading.has_label_for_each_value):
            raise InputError(f"A metric of regression needs a number as the label of each value of {reading.output!r}.")
        self.count_of_rows, self._origin = 0, np.zeros(())
        self.absolute = self.squared = self.total = self.total_squared = self.size = np.zeros(())
        """Sums for each column. The two totals are of the targets less the first, which keeps their digits."""

    def add(self, label: None, answers: Answers, baseline: Answers) -> None:
        targets = answers.targets.numbers if self.needs is Needs.LABELS else baseline.numbers
        if not len(targets):
            return
        self._origin = self._origin if self.count_of_rows else targets[0]
        errors, shifted = answers.numbers - targets, targets - self._origin
        self.count_of_rows += len(targets)
        self.absolute, self.squared = self.absolute + abs(errors).sum(0), self.squared + (errors**2).sum(0)
        self.total, self.total_squared = self.total + shifted.sum(0), self.total_squared + (shifted**2).sum(0)
        self.size = self.size + (targets**2).sum(0)


class RootMeanSquare(_Residuals):
    def value(self) -> float | None:
        return math.sqrt(self.squared.mean() / self.count_of_rows) if self.count_of_rows else None


class MeanAbsolute(_Residuals):
    def value(self) -> float | None:
        return float(self.absolute.mean() / self.count_of_rows) if self.count_of_rows else None


class Determination(_Residuals):
    """R², as the mean over the columns whose targets vary."""

    higher_is_better = True

    def value(self) -> float | None:
        variation = self.total_squared - self.total**2 / max(self.count_of_rows, 1)
        varies = ~(variation <= 0)
        return float(np.mean(1 - self.squared[varies] / variation[varies])) if varies.any() else None


class RelativeError(_Residuals):
    """Against fp32. Unlike a cosine, it sees an output that is scaled."""

    needs = Needs.BASELINE

    def value(self) -> float | None:
        return math.sqrt(self.squared.sum() / self.size.sum()) if self.size.any() else None
