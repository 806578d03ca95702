"""Metrics of the probabilities that a model gives."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnx_fp16.evaluation.metrics.base import Mean, Needs
from onnx_fp16.evaluation.padding.fill import IGNORED
from onnx_fp16.evaluation.reading import Answers
from onnx_fp16.verification.compare.measures import divergences


class Divergence(Mean):
    """KL(target ‖ model) in nats. The target is the soft labels, or else what fp32 gives."""

    higher_is_better = False

    def __init__(self, task: Any, argument: str | None) -> None:
        super().__init__(task, argument)
        self.needs = Needs.LABELS if task.reading.has_soft_labels else Needs.BASELINE

    def figures(self, label: None, answers: Answers, baseline: Answers) -> np.ndarray:
        logs = np.log(answers.targets.soft) if self.task.reading.has_soft_labels else baseline.log_probabilities
        return divergences(logs, answers.log_probabilities)[np.exp(logs).any(axis=1)]


class Perplexity(Mean):
    higher_is_better = False

    def figures(self, label: None, answers: Answers, baseline: Answers) -> np.ndarray:
        labels = answers.targets.classes
        (known,) = np.nonzero(labels != IGNORED)
        return -answers.log_probabilities[known, labels[known]]

    def value(self) -> float | None:
        loss = super().value()
        return None if loss is None else float(np.exp(loss))
