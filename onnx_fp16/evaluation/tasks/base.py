"""What a task is."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from onnx_fp16.errors import InputError
from onnx_fp16.evaluation.data.batch import Options
from onnx_fp16.evaluation.subject import Subject
from onnx_fp16.runtime.feeds import Feed, RunModel
from onnx_fp16.samples.preprocessing import Modality, Preprocessor


@dataclass(frozen=True)
class Case:
    """One row of the data."""

    place: str
    given: Any
    """A file, a text or a feed."""
    label: Any = None


@dataclass(frozen=True)
class Graphs:
    """The model in one precision."""

    model: RunModel
    encoder: RunModel | None = None


@dataclass(frozen=True)
class Measure:
    higher_is_better: bool = True
    needs_labels: bool = False
    needs_baseline: bool = False
    usual_count: int | None = None
    """For a metric that takes a number after an @."""


class Task(ABC):
    metrics: ClassVar[dict[str, Measure]]
    output: str = "logits"
    """The output that the answers are read from."""
    cases: list[Case]
    is_alone = False
    """Whether one precision runs, so that a `baseline` is only the answers again."""

    def __init__(self, subject: Subject, data: Any, options: Options, output_name: str | None) -> None:
        self.subject, self.options = subject, options
        self.notes: list[str] = []
        self.output = output_name or self.usual_output()
        if self.output not in subject.interface.outputs:
            known = ", ".join(list(subject.interface.outputs)[:6])
            raise InputError(f"{subject.name} has no output {self.output!r} to score; it has {known}.")
        self.cases = self.read(data)

    @classmethod
    @abstractmethod
    def suits(cls, subject: Subject, data: Any) -> bool:
        """Whether this is what a user means who names no metric."""

    def usual_output(self) -> str:
        return self.output

    @abstractmethod
    def read(self, data: Any) -> list[Case]: ...

    @abstractmethod
    def answer(self, graphs: Graphs, case: Case) -> Any: ...

    @abstractmethod
    def score(self, metric: str, count: int, answers: Sequence[Any], baseline: Sequence[Any]) -> float | None:
        """`baseline` is what fp32 gave, and `count` the number after the metric's @."""

    @abstractmethod
    def shown(self, answer: Any) -> Any:
        """An answer as it is listed and saved."""

    def differs(self, answer: Any, baseline: Any) -> bool:
        return bool(self.shown(answer) != self.shown(baseline))

    def preprocessor(self, modality: Modality) -> Preprocessor:
        found = self.subject.preprocessor(modality)
        if found is None:
            what = "tokenizer" if modality == "text" else "preprocessor_config.json"
            raise InputError(f"This data needs the model's {what}, and {self.subject.name} has none beside it.")
        return found


def path_of(data: Any) -> Path | None:
    return Path(data) if isinstance(data, str | os.PathLike) else None


def feed_for(subject: Subject, values: Feed) -> Feed:
    """The graph's inputs out of `values`. Floats are left as they are, since a broken fp16 run must go on."""
    inputs = subject.interface.inputs
    if missing := [name for name in inputs if name not in values]:
        raise InputError(f"{subject.name} takes {missing[0]!r}, which this data does not give.")
    return {n: values[n] if s.dtype.kind == "f" else np.asarray(values[n], s.dtype) for n, s in inputs.items()}


def mean(figures: Sequence[float]) -> float | None:
    return float(np.mean(figures)) if len(figures) else None
