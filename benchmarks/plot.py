"""A comparison as a picture: one line of panels for each model."""

from __future__ import annotations

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.page import memory_text, seconds_text
from benchmarks.results import Results, Row
from benchmarks.tools import TOOLS
from onnx_fp16.config import OptimizationConfig, tolerance_of
from onnx_fp16.report.text import figure_text

_OURS, _OTHER, _FAILED = "#1f6fb2", "#8c96a0", "#e3b0aa"
_SMALLEST_ERROR, _LARGEST_ERROR = 1e-4, 30.0


def draw(results: Results, path: Path) -> None:
    figure = Figure(figsize=(10, 0.7 + 0.3 * len(results.rows) + 0.3 * len(results.models)), layout="constrained")
    grid = figure.subplots(len(results.models), 3, sharex="col", sharey="row", squeeze=False)
    for (error, time, memory), model in zip(grid, results.models, strict=True):
        rows = [row for row in results.rows if row.model == model]
        error.set_yticks(range(len(rows)), [TOOLS[row.tool].label for row in rows])
        error.set(xscale="log", xlim=(_SMALLEST_ERROR, _LARGEST_ERROR), ylim=(len(rows) - 0.4, -0.6))
        error.set_title(model, loc="left", fontweight="bold", fontsize=10)
        error.axvline(tolerance_of(OptimizationConfig()), color="black", linestyle=":", linewidth=0.8)
        for at, row in enumerate(rows):
            found = row.quality.error if row.quality else None
            length = 1 if row.quality and found is None else min(max(found or 0, _SMALLEST_ERROR), 1)
            _bar(error, at, row, length, figure_text(found) if row.quality else row.outcome)
            if row.cost:
                _bar(time, at, row, row.cost.seconds, seconds_text(row.cost.seconds))
                _bar(memory, at, row, row.cost.peak_bytes / 1e6, memory_text(row.cost.peak_bytes))
    labels = ("error on unseen samples (dotted: tolerance)", "wall time, s", "peak memory, MB")
    for axes, label in zip(grid[-1], labels, strict=True):
        axes.set_xlabel(label)
    for axes in grid.flat:
        axes.margins(x=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Shorter is better. Red: no model, or one that does not load or pass.", fontsize=9)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "onnx-fp16"}):
        figure.savefig(path, metadata={"Date": None})


def _bar(axes: Axes, at: int, row: Row, length: float, text: str) -> None:
    passed = row.quality and row.quality.passed
    colour = _FAILED if not passed else _OURS if TOOLS[row.tool].is_ours else _OTHER
    backing = {"facecolor": "white", "linewidth": 0, "pad": 0.5}  # The tolerance's line runs behind.
    axes.bar_label(axes.barh(at, length, color=colour), [text], padding=3, fontsize=8, bbox=backing)
