"""Adds up what the models give, batch by batch, and holds the totals to the allowed loss."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from onnx_fp16.errors import InputError, warn
from onnx_fp16.evaluation import rows
from onnx_fp16.evaluation.data.batch import Batch
from onnx_fp16.evaluation.metrics import Choice, usual
from onnx_fp16.evaluation.metrics.base import Metric, Needs
from onnx_fp16.evaluation.reading import Answers, Reading
from onnx_fp16.evaluation.result import PRECISIONS
from onnx_fp16.runtime.feeds import Outputs

_ROUNDING = 1e-12  # 0.91 - 0.90 is a little more than 0.01.
_NO_LABELS = "labels: a `labels` array, or a column that is called label or named by --label-column"
_NO_BASELINE = "both an fp32 and an fp16 run (--reference gives the fp32 model for one that is already fp16)"


class Tally:
    def __init__(
        self,
        reading: Reading,
        choices: Sequence[Choice],
        precisions: Sequence[str],
        save: Callable[[rows.Record], None] | None = None,
    ) -> None:
        """Without `choices`, the usual metrics."""
        self._reading, self._save, self._compares = reading, save, len(precisions) > 1
        self._metrics: dict[str, dict[str, Metric]] = {}
        self._left_out: dict[str, bool] = {}
        for choice in choices or usual(reading):
            self._enter(choice, precisions, asked=bool(choices))
        if not self._metrics:
            lacking = _NO_BASELINE if choices or reading.is_embedding else f"{_NO_LABELS}; or {_NO_BASELINE}"
            raise InputError(f"There is nothing to measure on {reading.output!r}. That needs {lacking}.")
        used = [by_precision[precisions[0]] for by_precision in self._metrics.values()]
        self._with_labels = any(metric.needs is Needs.LABELS for metric in used)
        self._as_classes = any(metric.needs is not Needs.NOTHING and not metric.on_embeddings for metric in used)
        self.rows = 0
        self.changed: list[rows.Record] = []
        self.changed_count = 0 if self._compares and self._as_classes else None
        self.non_finite = dict.fromkeys(precisions, 0)

    def _enter(self, choice: Choice, precisions: Sequence[str], asked: bool) -> None:
        metric = choice.make(self._reading)
        if metric.needs is Needs.LABELS and not (self._reading.has_labels or self._reading.predicts_next):
            raise InputError(f"The metric {choice.name!r} needs {_NO_LABELS}.")
        if metric.needs is not Needs.BASELINE or self._compares:
            self._metrics[choice.name] = {precision: choice.make(self._reading) for precision in precisions}
        elif asked:  # No error, so that one list of metrics serves with `fp16` on and off.
            warn(f"The metric {choice.name!r} is left empty: it needs {_NO_BASELINE}.")
            self._left_out[choice.name] = metric.higher_is_better

    @np.errstate(all="ignore")
    def add(self, batch: Batch, outputs: Mapping[str, Outputs]) -> None:
        """`outputs` is by precision."""
        values = {precision: self._reading.values(batch, given) for precision, given in outputs.items()}
        if len(shapes := [value.shape for value in values.values()]) > 1 and shapes[0] != shapes[1]:
            raise InputError(
                f"{batch.places[0]}: {self._reading.output!r} has shape {list(shapes[0])} in fp32 and "
                f"{list(shapes[1])} in fp16, so its rows cannot be compared."
            )
        targets = self._reading.targets(batch, next(iter(values.values())))
        answers = {precision: Answers(value, targets) for precision, value in values.items()}
        for precision, given in answers.items():
            self.non_finite[precision] += int(given.broken.sum())
            for by_precision in self._metrics.values():
                by_precision[precision].add(given, answers.get("fp32", given))
        if self._save or self.changed_count is not None:
            for record in rows.records(answers, self.rows, self._as_classes, self._with_labels):
                if self._save:
                    self._save(record)
                if record.get("changed"):
                    self.changed_count = (self.changed_count or 0) + 1
                    if len(self.changed) < rows.LISTED_CHANGES:
                        self.changed.append(rows.as_change(record))
        self.rows += len(batch)

    @np.errstate(all="ignore")
    def scores(self) -> dict[str, dict[str, Any]]:
        scores = {}
        for name, by_precision in self._metrics.items():
            found = {precision: metric.value() for precision, metric in by_precision.items()}
            if None in found.values():
                warn(f"The metric {name!r} is left empty: the data has too few rows for it, or none with its labels.")
            scores[name] = score_of(found, next(iter(by_precision.values())).higher_is_better)
        return scores | {name: score_of({}, higher) for name, higher in self._left_out.items()}


def score_of(found: Mapping[str, float | None], higher_is_better: bool) -> dict[str, Any]:
    before, after = map(found.get, PRECISIONS)
    difference = None if before is None or after is None else after - before
    return {"fp32": before, "fp16": after, "difference": difference, "higher_is_better": higher_is_better}


def losses(scores: Mapping[str, Mapping[str, Any]], max_drop: float) -> list[str]:
    """A sentence for each metric that fp16 makes worse by more than `max_drop`."""
    drops = {
        name: -score["difference"] if score["higher_is_better"] else score["difference"]
        for name, score in scores.items()
        if score["difference"] is not None
    }
    if not drops:
        return ["No metric could be measured, so nothing was shown."]
    return [
        f"{name} is worse in fp16 by {drop:.4g}, and {max_drop:g} is allowed."
        if np.isfinite(drop)
        else f"{name} is not finite."
        for name, drop in drops.items()
        if not drop <= max_drop + _ROUNDING
    ]
