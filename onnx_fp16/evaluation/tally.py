"""Adds up what the models answer, case by case, and holds the totals to the allowed loss."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from onnx_fp16.errors import InputError, warn
from onnx_fp16.evaluation.choices import Choice, choose
from onnx_fp16.evaluation.metrics.base import Metric, Needs
from onnx_fp16.evaluation.result import PRECISIONS
from onnx_fp16.evaluation.rows import Record
from onnx_fp16.evaluation.tasks.base import Case, Task

_LISTED_CHANGES = 1000
_ROUNDING = 1e-12  # 0.91 - 0.90 is a little more than 0.01.
_NO_LABELS = "labels: a `labels` array, or a column that is called label or named by --label-column"
_NO_BASELINE = "both an fp32 and an fp16 run (--reference gives the fp32 model for one that is already fp16)"


class Tally:
    def __init__(
        self,
        task: Task,
        choices: Sequence[Choice],
        precisions: Sequence[str],
        save: Callable[[Record], None] | None = None,
    ) -> None:
        """Without `choices`, the task's usual metrics."""
        self._task, self._save = task, save
        self._metrics: dict[str, dict[str, Metric]] = {}
        self._left_out: dict[str, bool] = {}
        for choice in choices or choose(task.usual_metrics()):
            self._enter(choice, precisions, asked=bool(choices))
        if not self._metrics:
            lacking = _NO_BASELINE if choices or task.has_labels else f"{_NO_LABELS}; or {_NO_BASELINE}"
            raise InputError(f"There is nothing to measure on {task.output!r}. That needs {lacking}.")
        self.rows = 0
        self.changed: list[Record] = []
        self.changed_count: int | None = None
        """None if the answers are not of a kind that changes or stays, or if only one precision runs."""

    def _enter(self, choice: Choice, precisions: Sequence[str], asked: bool) -> None:
        metric = choice.metric(self._task, choice.argument)
        if metric.needs is Needs.LABELS and not self._task.has_labels:
            if asked:
                raise InputError(
                    f"The metric {choice.name!r} needs {_NO_LABELS}. docs/evaluation.md has the other forms."
                )
        elif metric.needs is not Needs.BASELINE or len(precisions) > 1:
            self._metrics[choice.name] = {
                precision: choice.metric(self._task, choice.argument) for precision in precisions
            }
        elif asked:  # No error, so that one list of metrics serves with `fp16` on and off.
            warn(f"The metric {choice.name!r} is left empty: it needs {_NO_BASELINE}.")
            self._left_out[choice.name] = metric.higher_is_better

    def add(self, case: Case, answers: Mapping[str, Any]) -> None:
        """`answers` is by precision."""
        for by_precision in self._metrics.values():
            for precision, metric in by_precision.items():
                metric.add(case.label, answers[precision], answers.get("fp32", answers[precision]))
        if self._save or not self.rows or self.changed_count is not None:
            used = [next(iter(by_precision.values())) for by_precision in self._metrics.values()]
            for row, record in enumerate(self._task.records(case, answers, used), self.rows):
                self._note({"row": row, **record})
        self.rows += self._task.rows_of(case)

    def _note(self, record: Record) -> None:
        if self._save:
            self._save(record)
        if "changed" in record:
            self.changed_count = (self.changed_count or 0) + record["changed"]
            if record["changed"] and len(self.changed) < _LISTED_CHANGES:
                self.changed.append(self._task.as_change(record))

    def scores(self) -> dict[str, dict[str, Any]]:
        scores = {}
        for name, by_precision in self._metrics.items():
            found = {precision: metric.value() for precision, metric in by_precision.items()}
            if all(figure is None for figure in found.values()):
                warn(f"The metric {name!r} is left empty: the data has too few rows for it, or none with its labels.")
            scores[name] = _score_of(found, next(iter(by_precision.values())).higher_is_better)
        return scores | {name: _score_of({}, higher) for name, higher in self._left_out.items()}


def _score_of(found: Mapping[str, float | None], higher_is_better: bool) -> dict[str, Any]:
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
