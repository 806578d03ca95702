"""What a task is."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from onnx_fp16.errors import InputError
from onnx_fp16.evaluation.data.batch import Options
from onnx_fp16.evaluation.metrics.base import Metric
from onnx_fp16.evaluation.model_pair import Graphs
from onnx_fp16.evaluation.result import WorstImage
from onnx_fp16.evaluation.rows import Record
from onnx_fp16.evaluation.subject import Subject
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples.preprocessing import Modality, Preprocessor


@dataclass(frozen=True)
class Case:
    """What the model gives one answer to: a row of the data, or a batch of rows."""

    place: str
    given: Any
    """A file, a text, a feed or a batch."""
    label: Any = None


class Task(ABC):
    metrics: ClassVar[dict[str, type[Metric]]]
    output: str = "logits"
    """The output that the answers are read from."""
    cases: Iterable[Case]
    rows: int | None
    """How many there are, if that is known before they are read."""
    has_labels: bool

    def __init__(self, subject: Subject, options: Options) -> None:
        self.subject, self.options = subject, options
        self.notes: list[str] = []

    @classmethod
    @abstractmethod
    def suits(cls, subject: Subject, data: Any) -> bool:
        """Whether this is what a user means who names no metric."""

    @abstractmethod
    def open(self, data: Any, output_name: str | None, asked: Sequence[type[Metric]]) -> None: ...

    @abstractmethod
    def answer(self, graphs: Graphs, case: Case) -> Any: ...

    @abstractmethod
    def records(self, case: Case, answers: Mapping[str, Any], metrics: Sequence[Metric]) -> list[Record]:
        """One for each row of the case. `answers` is by precision. With two, a record says whether they `changed`."""

    def usual_metrics(self) -> list[str]:
        """Asked after the first answer. Those that lack labels or a baseline are then dropped."""
        return list(self.metrics)

    def rows_of(self, case: Case) -> int:
        return 1

    def broken_rows(self, graphs: Graphs, answer: Any) -> int:
        """How many rows of the latest case met NaN or an overflow."""
        return graphs.are_broken

    def worst_image(self) -> WorstImage | None:
        """Once all cases are answered: the one on which the precisions differ most, if that can be drawn."""
        return None

    def as_change(self, record: Record) -> Record:
        """A record that changed, as the report lists it."""
        return {name: value for name, value in record.items() if name != "changed"}


class RowByRow(Task):
    """A task whose every case is one row, and whose answer takes more than reading an output."""

    def open(self, data: Any, output_name: str | None, asked: Sequence[type[Metric]]) -> None:
        self.output = output_name or self.usual_output()
        if self.output not in self.subject.interface.outputs:
            known = ", ".join(list(self.subject.interface.outputs)[:6])
            raise InputError(f"{self.subject.name} has no output {self.output!r} to score; it has {known}.")
        self.cases = cases = self.read(data)
        self.rows, self.has_labels = len(cases), bool(cases) and cases[0].label is not None

    def usual_output(self) -> str:
        return self.output

    @abstractmethod
    def read(self, data: Any) -> list[Case]: ...

    @abstractmethod
    def shown(self, answer: Any) -> Any:
        """An answer as it is listed and saved."""

    def differs(self, answer: Any, baseline: Any) -> bool:
        return bool(self.shown(answer) != self.shown(baseline))

    def records(self, case: Case, answers: Mapping[str, Any], metrics: Sequence[Metric]) -> list[Record]:
        texts = {"place": case.place, "text": case.given, "label": case.label}
        record: Record = {name: value for name, value in texts.items() if isinstance(value, str)}
        record |= {precision: self.shown(answer) for precision, answer in answers.items()}
        return [record | {"changed": self.differs(answers["fp16"], answers["fp32"])} if len(answers) > 1 else record]

    def preprocessor(self, modality: Modality) -> Preprocessor:
        found = self.subject.recipes.preprocessor(modality)
        if found is None:
            what = "tokenizer" if modality == "text" else "preprocessor_config.json"
            raise InputError(f"This data needs the model's {what}, and {self.subject.name} has none beside it.")
        return found


def path_of(data: Any) -> Path | None:
    return Path(data) if isinstance(data, str | os.PathLike) else None


def feed_for(subject: Subject, values: Feed) -> Feed:
    """The graph's inputs out of `values`. Floats are left as they are, since a broken fp16 run must go on."""
    inputs = subject.interface.tensors
    if missing := [name for name in inputs if name not in values]:
        raise InputError(f"{subject.name} takes {missing[0]!r}, which this data does not give.")
    return {n: values[n] if s.dtype.kind == "f" else np.asarray(values[n], s.dtype) for n, s in inputs.items()}
