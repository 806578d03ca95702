"""What a metric is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from enum import Enum, auto
from typing import Any

import numpy as np

from onnx_fp16.errors import InputError


class Needs(Enum):
    NOTHING = auto()
    LABELS = auto()
    BASELINE = auto()


class Metric(ABC):
    """Scores one model's answers to a task, a case at a time."""

    needs = Needs.LABELS
    higher_is_better = True
    on_embeddings = False
    on_numbers = False
    """Whether it takes the output as predicted numbers. A metric that is on neither takes it as classes."""
    takes_argument = False
    """As in `accuracy@5`."""

    def __init__(self, task: Any, argument: str | None) -> None:
        self.task, self.argument = task, argument

    @abstractmethod
    def add(self, label: Any, answer: Any, baseline: Any) -> None:
        """`baseline` is what fp32 gave. Without one, it is `answer` again."""

    @abstractmethod
    def value(self) -> float | None:
        """None if the data gave nothing to measure."""

    def count(self, default: int) -> int:
        """The argument, where it is a number such as the k of top k."""
        if self.argument is not None and not (self.argument.isdecimal() and int(self.argument)):
            raise InputError(f"A whole number, 1 or more, must follow the @ in this metric, not {self.argument!r}.")
        return int(self.argument or default)


class Mean(Metric):
    """The mean of a figure for each position or row."""

    _sum, _count = 0.0, 0

    @abstractmethod
    def figures(self, label: Any, answer: Any, baseline: Any) -> Any: ...

    def add(self, label: Any, answer: Any, baseline: Any) -> None:
        figures = np.asarray(self.figures(label, answer, baseline))
        self._sum += float(figures.sum(dtype=np.float64))
        self._count += len(figures)

    def value(self) -> float | None:
        return self._sum / self._count if self._count else None
