"""A report as Markdown tables, for a pull request or a model card."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Sequence

from onnx_fp16.report import text
from onnx_fp16.report.data import FolderReport, Report, by_graph

# An underscore inside a word means nothing, and a colon or a dot only where it would start a link.
_MARKUP = re.compile(r"[\\`*\[\]|~$#!@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def render(report: Report | FolderReport) -> str:
    graphs = by_graph(report)
    overview = [[name, each.verdict, *_figures(each)] for name, each in graphs.items()]
    half = next(iter(graphs.values())).half_label
    blocks = [
        f"## {half} conversion: {report.verdict}",
        table(["Graph", "Verdict", "Worst error", f"Weights in {half}", f"Matrix work in {half}", "Size"], overview),
    ]
    if isinstance(report, FolderReport) and report.together:
        blocks.append(report.together.finding)
    for name, each in graphs.items():
        blocks += [f"### {escaped(name)}", f"{escaped(text.headline(each))}."]
        if each.quantisation:
            blocks.append(escaped(text.quantisation_text(each.quantisation)))
        if each.outputs:
            blocks.append(f"{escaped(text.later_traffic(each))}.")
            blocks.append(table(["Output", "Relative error", "Tolerance", "Result"], _outputs(each)))
        remarks = [*(f"Failure: {line}" for line in each.failures), *(f"Warning: {line}" for line in each.warnings)]
        if remarks:
            blocks.append("\n".join(f"- {escaped(line)}" for line in remarks))
    return "\n\n".join(blocks) + "\n"


def _figures(report: Report) -> list[str]:
    return [
        text.figure_text(report.error) if report.outputs else "not measured",
        text.share_text(report.fp16_weight_share),
        text.share_text(report.fp16_flop_share),
        f"{text.size_text(report.bytes_before)} to {text.size_text(report.bytes_after)}",
    ]


def _outputs(report: Report) -> Iterable[list[str]]:
    for name, found in report.outputs.items():
        limit = found.reason or "own function" if found.tolerance is None else text.figure_text(found.tolerance)
        yield [name, text.figure_text(found.relative_l2), limit, "passed" if found.passed else "failed"]


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [head, ["---"] * len(head), *([escaped(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def escaped(words: str) -> str:
    """Names come from a model's author, and must stay text."""
    return html.escape(_MARKUP.sub(lambda found: "\\" + found[0], text.printable(words)), quote=False)
