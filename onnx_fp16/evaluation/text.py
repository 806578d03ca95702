"""An evaluation as a summary that fits one screen."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from onnx_fp16.evaluation.result import PRECISIONS, Evaluation
from onnx_fp16.report.tables import labelled, printable, table
from onnx_fp16.report.text import headline, share_text

_CHANGES, _EXCERPT = 10, 60


def summary(result: Evaluation) -> str:
    lines = [title(result), *result.failures]
    return "\n".join(
        [*map(printable, lines), "", table(metric_rows(result), of_figures=True), "", labelled(details(result))]
    )


def title(result: Evaluation) -> str:
    device = "simulated on the CPU" if result.method == "simulated" else f"ran on the {result.method} provider"
    where = f"fp16 {device}" if result.method else "fp32 alone"
    verdict = f"{result.verdict.upper()}: " if result.verdict else ""
    return f"{verdict}{result.rows:,} row{'s' * (result.rows != 1)}; {where}"


def heading(result: Evaluation, column: str) -> str:
    return "reference" if column == "fp32" and result.reference_is_fp16 else column


def metric_rows(result: Evaluation) -> list[list[str]]:
    """The first is the header."""
    columns = [precision for precision in PRECISIONS if precision in result.non_finite_rows]
    if len(columns) > 1:
        columns.append("difference")
    rows = [[name, *(_figure(score[c], c == "difference") for c in columns)] for name, score in result.metrics.items()]
    return [["", *(heading(result, column) for column in columns)], *rows]


def _figure(value: float | None, signed: bool) -> str:
    if value is None or not math.isfinite(value):
        return "-" if value is None else "not finite"
    style = ".4f" if not value or 1e-3 <= abs(value) < 1e5 else ".1e"
    return format(value or 0.0, "+" * bool(signed and value) + style)


def details(result: Evaluation) -> Iterator[tuple[str, list[str]]]:
    yield "Model", [f"{result.source}, output {result.output!r}"]
    if report := result.conversion:
        yield "Conversion", [f"{headline(report)}; {share_text(report.fp16_weight_share)} of weights in fp16"]
    yield "Not finite", [f"{count:,} rows in {name}" for name, count in result.non_finite_rows.items() if count]
    if result.changed_count is not None:
        listed = [_change(change) for change in result.changed[:_CHANGES]]
        if result.changed_count > _CHANGES:
            listed.append("... --report and --predictions list more")
        yield "Changed", [f"{result.changed_count:,} of {result.rows:,} rows", *listed]
    if result.padded_batches:
        yield "Padded", [f"{result.padded_batches:,} batch{'es' * (result.padded_batches > 1)}, to multiples of 8"]
    yield "Notes", result.notes
    yield "Warnings", result.warnings


def _change(change: dict[str, Any]) -> str:
    before, after = ("not finite" if change[name] is None else change[name] for name in PRECISIONS)
    token = f", token {change['token']}" if "token" in change else ""
    label = f" (label {change['label']})" if change.get("label") is not None else ""
    text = change.get("text", "")
    excerpt = text[:_EXCERPT] + "..." * (len(text) > _EXCERPT)
    return f"{change['place']}{token}: {before} -> {after}{label}  {excerpt}".rstrip()
