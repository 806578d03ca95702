"""A comparison as Markdown: every row, and where onnx-fp16 loses."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from benchmarks.measure import Cost
from benchmarks.page import memory_text, quoted, seconds_text, table
from benchmarks.results import Quality, Results, Row
from benchmarks.tools import TOOLS
from onnx_fp16.report.text import figure_text, share_text

_HEADER = ("tool", "result", "error", "weights in fp16", "matrix work in fp16", "casts added", "time", "peak memory")

# What is compared, how it is read so that less is better, and how it is shown.
_MEASURES: list[tuple[str, Callable[[Cost, Quality], float], Callable[[float], str]]] = [
    ("error", lambda _, quality: float("inf") if quality.error is None else quality.error, figure_text),
    ("weights in fp16", lambda _, quality: -quality.weight_share, lambda share: share_text(-share)),
    ("matrix work in fp16", lambda _, quality: -quality.work_share, lambda share: share_text(-share)),
    ("casts added", lambda _, quality: quality.casts, str),
    ("time", lambda cost, _: cost.seconds, seconds_text),
    ("peak memory", lambda cost, _: cost.peak_bytes, memory_text),
]


def paragraphs(results: Results, plot: str) -> Iterator[str]:
    yield f"Measured on {results.setting}."
    yield f"![Error, time and peak memory of each tool on each model]({plot})"
    for model in results.models:
        rows = [row for row in results.rows if row.model == model]
        yield f"### {model}"
        yield table(_HEADER, map(cells, rows))
        yield "\n".join(f"- {TOOLS[row.tool].label}: {quoted(row.cause)}" for row in rows if row.cause)

    yield "### Where onnx-fp16 loses"
    yield "Each measure on which another tool, with a model that passes, beats the default `optimize`."
    yield table(("model", "measure", "onnx-fp16", "best other", "by"), _losses(results)) or "None in this run."


def cells(row: Row) -> list[str]:
    quality = [show(read(row.cost, row.quality)) for _, read, show in _MEASURES[:4]] if row.cost and row.quality else []
    cost = [seconds_text(row.cost.seconds), memory_text(row.cost.peak_bytes)] if row.cost else []
    return [TOOLS[row.tool].label, row.outcome, *(quality or [""] * 4), *(cost or [""] * 2)]


def _losses(results: Results) -> Iterator[tuple[str, ...]]:
    for model in results.models:
        ours = results.find(model, "verified")
        rivals = [
            (TOOLS[row.tool].label, row.cost, row.quality)
            for row in results.rows
            if row.model == model and not TOOLS[row.tool].is_ours and row.cost and row.quality and row.quality.passed
        ]
        if not ours or not rivals:
            continue
        if not (ours.cost and ours.quality and ours.quality.passed):
            yield model, "result", ours.outcome, "passes", ", ".join(label for label, _, _ in rivals)
            continue
        for name, read, show in _MEASURES:
            own = read(ours.cost, ours.quality)
            best, label = min((read(cost, quality), label) for label, cost, quality in rivals)
            if best < own and show(best) != show(own):
                yield model, name, show(own), show(best), label
