"""Classifiers, regressors, language models and embedding models: each batch runs once, and one output is scored."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from onnx_fp16.errors import InputError
from onnx_fp16.evaluation.data import open_data
from onnx_fp16.evaluation.metrics.base import Metric, Needs
from onnx_fp16.evaluation.metrics.distributions import Divergence, Perplexity
from onnx_fp16.evaluation.metrics.embeddings import Cosine, Neighbours
from onnx_fp16.evaluation.metrics.predictions import F1, Accuracy, Agreement
from onnx_fp16.evaluation.metrics.regression import Determination, MeanAbsolute, RelativeError, RootMeanSquare
from onnx_fp16.evaluation.model_pair import Graphs
from onnx_fp16.evaluation.padding.fill import IGNORED
from onnx_fp16.evaluation.reading import NO_CLASS, Answers, Reading
from onnx_fp16.evaluation.rows import Record
from onnx_fp16.evaluation.subject import Subject
from onnx_fp16.evaluation.tasks.base import Case, Task


class OneOutput(Task):
    metrics: ClassVar = {
        "accuracy": Accuracy,
        "f1": F1,
        "agreement": Agreement,
        "kl": Divergence,
        "perplexity": Perplexity,
        "cosine": Cosine,
        "neighbours": Neighbours,
        "rmse": RootMeanSquare,
        "mae": MeanAbsolute,
        "r2": Determination,
        "relative_error": RelativeError,
    }
    reading: Reading
    """How the output is to be read. The first answer decides that."""

    @classmethod
    def suits(cls, subject: Subject, data: Any) -> bool:
        return True

    def open(self, data: Any, output_name: str | None, asked: Sequence[type[Metric]]) -> None:
        if self.subject.encoder:
            raise InputError(
                f"{self.subject.name} has an encoder and a decoder, so it is scored on what it generates: "
                "by wer, cer, exact_match or token_agreement. For another metric, name one of its .onnx files."
            )
        own = [metric for metric in asked if metric in self.metrics.values() and metric is not RelativeError]
        layout = self.subject.box_layout if own else None
        if layout and output_name in (None, layout.output):
            raise InputError(
                f"The output {layout.output!r} holds a detector's boxes, which that metric says nothing about. "
                "Use box_agreement, box_iou or map."
            )
        self._asked = own
        self._data, self._output_name = open_data(data, self.subject, self.options), output_name
        self._for_embeddings = bool(asked) and all(metric.on_embeddings for metric in asked)
        self.cases, self.rows = (Case(batch.places[0], batch) for batch in self._data.batches), self._data.rows
        self._latest: tuple[Case, str, tuple[int, ...]] | None = None

    def answer(self, graphs: Graphs, case: Case) -> Answers:
        if hasattr(self, "reading"):
            outputs = graphs.model.on_padded(case.given.feed, self.output)
        else:
            outputs = graphs.model(case.given.feed)
            self.reading = Reading(
                self.subject, self._data, case.given, outputs, self._output_name, self._for_embeddings
            )
            self.output, self.notes = self.reading.output, [*self._data.notes, *self.reading.notes]
            self.has_labels = self.reading.has_labels or self.reading.predicts_next
            self._refuse_what_does_not_fit()
        values = self.reading.values(case.given, outputs)
        if self._latest and self._latest[0] is case and self._latest[2] != values.shape:
            raise InputError(
                f"{case.place}: {self.output!r} has shape {list(self._latest[2])} in {self._latest[1]} and "
                f"{list(values.shape)} in {graphs.model.precision}, so its rows cannot be compared."
            )
        self._latest = case, graphs.model.precision, values.shape
        return Answers(values, self.reading.targets(case.given, values))

    def _refuse_what_does_not_fit(self) -> None:
        reading = self.reading
        for metric in self._asked:
            if (metric.on_embeddings and reading.is_one_number) or (
                reading.is_regression and reading.has_labels and not (metric.on_numbers or metric.on_embeddings)
            ):
                name = next(name for name, kind in self.metrics.items() if kind is metric)
                raise InputError(
                    f"The metric {name!r} does not fit {self.output!r}, which predicts a number. Use rmse, mae or r2."
                )

    def usual_metrics(self) -> list[str]:
        if self.reading.is_regression:
            return ["rmse", "mae", "r2"] if self.reading.has_labels else ["r2", "relative_error"]
        if self.reading.is_language_model:
            return ["perplexity", "agreement", "kl"]
        if self.reading.is_embedding:
            # Unless its name says that it is one, it may as well be several predicted numbers.
            return ["cosine", "neighbours"] + ["relative_error"] * (not self.reading.is_named_embedding)
        return ["accuracy", "f1"] * self.reading.has_labels + ["agreement"] + ["kl"] * self.reading.is_float

    def rows_of(self, case: Case) -> int:
        return len(case.given)

    def broken_rows(self, graphs: Graphs, answer: Answers) -> int:
        return int(answer.broken.sum())

    def records(self, case: Case, answers: Mapping[str, Answers], metrics: Sequence[Metric]) -> list[Record]:
        reading, targets = self.reading, next(iter(answers.values())).targets
        as_classes = any(
            metric.needs is not Needs.NOTHING and not (metric.on_embeddings or metric.on_numbers) for metric in metrics
        )
        ends = np.cumsum(targets.counted.sum(axis=1))[:-1]

        def named(numbers: np.ndarray) -> list[Any]:
            rows = [
                [None if number in (NO_CLASS, IGNORED) else reading.classes.name(number) for number in part.tolist()]
                for part in np.split(numbers, ends)
            ]
            return rows if reading.per_token else [row[0] for row in rows]

        columns: dict[str, Any] = {"place": case.given.places}
        if case.given.texts:
            columns["text"] = case.given.texts
        if any(metric.needs is Needs.LABELS for metric in metrics):
            columns["label"] = named(targets.classes) if as_classes else case.given.labels.tolist()
        for precision, given in answers.items():
            plain = given.vectors if reading.is_float and not as_classes else given.values
            plain = plain.ravel() if reading.is_regression and reading.is_one_number else plain
            columns[precision] = named(given.predicted) if as_classes else plain.tolist()
        if as_classes and len(answers) > 1:
            columns["changed"] = [old != new for old, new in zip(columns["fp32"], columns["fp16"], strict=True)]
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def as_change(self, record: Record) -> Record:
        """A row of tokens is cut down to the first that changed."""
        change = super().as_change(record)
        if isinstance(change["fp32"], list):
            at = next(
                at for at, (old, new) in enumerate(zip(change["fp32"], change["fp16"], strict=True)) if old != new
            )
            change |= {name: change[name][at] for name in ("label", "fp32", "fp16") if name in change} | {"token": at}
        return change
