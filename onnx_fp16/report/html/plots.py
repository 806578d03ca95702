"""Where the marks of the two plots go. Across is a layer's place in the graph, down is 0 to 100."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from onnx_fp16.report.data import Layer, Report
from onnx_fp16.report.text import figure_text, printable

PRECISIONS = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "rescaled": "rescaled fp16"}

_HALF = (2.0**-14, 65504.0)
_TICKS = 8
_MARGIN = 3.0  # Above and below the scale, so that no dot is cut.


@dataclass(frozen=True)
class Limit:
    label: str
    y: float
    is_upper: bool


@dataclass(frozen=True)
class Plot:
    ticks: list[tuple[str, float]]
    limits: list[Limit]
    paths: dict[str, str]
    """The dots of each kind as one SVG path, since a browser is slow with an element for each."""
    heights: list[float | None]
    """For each layer; None if it has no figure."""


def ranges(report: Report) -> Plot:
    limits = [("fp16 ends at 65504", _HALF[1], True), ("fp16 loses digits below 6.1e-05", _HALF[0], False)]
    if report.half_type != "float16":  # It reaches as far as fp32.
        limits = []
    return _plot(report.layers, [layer.peak for layer in report.layers], limits, at_least=(-6, 6), at_most=(-10, 12))


def errors(report: Report) -> Plot:
    limits = [(f"tolerance {figure_text(report.tolerance)}", report.tolerance, True)] if report.tolerance else []
    near = math.ceil(math.log10(report.tolerance or 1e-2))
    figures = [layer.error for layer in report.layers]
    return _plot(report.layers, figures, limits, (min(near - 1, -4), near + 1), (min(near - 1, -7), max(near + 1, 3)))


def readouts(report: Report) -> list[list[str]]:
    """What the page says of the layer under the pointer."""
    return [
        [printable(one.node), printable(one.op), PRECISIONS[one.precision], measured(one.peak), measured(one.error)]
        for one in report.layers
    ]


def by_node(report: Report) -> dict[str, Layer]:
    """A control-flow node is a layer for each value that it passes on; the first stands for it."""
    return {layer.node: layer for layer in reversed(report.layers)}


def measured(figure: float | None) -> str:
    return "–" if figure is None else figure_text(figure) if figure else "0"


def highest(report: Report, figure: str) -> Layer | None:
    """The layer with the largest finite `peak` or `error`."""
    value = attrgetter(figure)
    known = (layer for layer in report.layers if value(layer) is not None and math.isfinite(value(layer)))
    return max(known, key=value, default=None)


def _plot(
    layers: Sequence[Layer],
    figures: Sequence[float | None],
    limits: Sequence[tuple[str, float, bool]],
    at_least: tuple[int, int],
    at_most: tuple[int, int],
) -> Plot:
    """The scale spans the powers of ten `at_least`, and grows to `at_most`. What is beyond lies on its edge."""
    exponents = [exponent for figure in figures if figure is not None and math.isfinite(exponent := _exponent(figure))]
    low = max(math.floor(min([*exponents, at_least[0]])), at_most[0])
    high = min(math.ceil(max([*exponents, at_least[1]])), at_most[1])

    def height(exponent: float) -> float:
        return round(_MARGIN + (100 - 2 * _MARGIN) * (high - min(max(exponent, low), high)) / (high - low), 1)

    heights = [None if figure is None else height(_exponent(figure)) for figure in figures]
    dots: dict[str, list[str]] = {kind: [] for kind in (*PRECISIONS, "not-finite")}
    for x, (layer, figure, y) in enumerate(zip(layers, figures, heights, strict=True)):
        if figure is not None:
            dots[layer.precision if math.isfinite(figure) else "not-finite"].append(f"M{x + 0.5} {y}h0")
    step = math.ceil((high - low) / _TICKS)
    return Plot(
        [(f"1e{power}" if power else "1", height(power)) for power in range(low, high + 1) if not power % step],
        [Limit(label, height(_exponent(value)), is_upper) for label, value, is_upper in limits],
        {kind: "".join(marks) for kind, marks in dots.items() if marks},
        heights,
    )


def _exponent(figure: float) -> float:
    return math.log10(figure) if figure > 0 else -math.inf if figure == 0 else math.inf
