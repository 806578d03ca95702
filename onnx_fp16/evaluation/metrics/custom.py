"""The user's own function as a metric."""

from __future__ import annotations

import pkgutil
import runpy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from onnx_fp16 import files
from onnx_fp16.errors import InputError
from onnx_fp16.evaluation.metrics.base import Metric, Needs
from onnx_fp16.evaluation.reading import Answers
from onnx_fp16.libraries import explained

Function = Callable[[Any, Any], float]


class Custom(Metric):
    """Calls `function(outputs, labels)` once, with all rows."""

    needs = Needs.NOTHING

    function: Function

    def __init__(self, task: Any, name: str | None) -> None:
        super().__init__(task, name)
        self._outputs: list[np.ndarray] = []
        self._labels: list[np.ndarray] = []

    def add(self, label: None, answers: Answers, baseline: Answers) -> None:
        batch = answers.targets.batch
        values = answers.values
        if values.dtype == self.task.reading.subject.half.dtype:
            values = values.astype(np.float32)
        self._outputs.append(values)
        if (labels := batch.soft_labels if batch.labels is None else batch.labels) is not None:
            self._labels.append(labels)

    def value(self) -> float:
        labels = _joined(self._labels) if self._labels else None
        if isinstance(labels, np.ndarray) and labels.dtype.kind in "OUS":
            labels = self._parsed(labels)
        with explained(f"The metric {self.argument!r} failed"):
            result = self.function(_joined(self._outputs), labels)
        try:
            return float(result)
        except (TypeError, ValueError):
            raise InputError(f"The metric {self.argument!r} must return a number, not {result!r:.60}.") from None

    def _parsed(self, labels: np.ndarray) -> np.ndarray:
        """A table's cells as classes, or else as numbers, or else as they are."""
        with suppress(InputError):
            return self.task.reading.classes.numbers(labels, [""] * len(labels))
        with suppress(TypeError, ValueError):
            return labels.astype(float)
        return labels


def custom_metric(user_function: Function) -> type[Metric]:
    class UsersMetric(Custom):
        function = staticmethod(user_function)
        higher_is_better = bool(getattr(user_function, "higher_is_better", True))

    return UsersMetric


def import_function(address: str) -> Function:
    """From `module:function` or `file.py:function`."""
    source, _, name = address.rpartition(":")
    files.note_read(source)
    with explained(f"The metric {address!r} could not be loaded"):
        found = runpy.run_path(source).get(name) if source.endswith(".py") else pkgutil.resolve_name(address)
    if not callable(found):
        raise InputError(f"{source} has no function {name!r}.")
    return found


def _joined(parts: list[np.ndarray]) -> np.ndarray | list[np.ndarray]:
    """One array, or a list of rows if batches differ in length."""
    if len({part.shape[1:] for part in parts}) == 1:
        return np.concatenate(parts)
    return [row for part in parts for row in part]
