"""Compares an fp32 export with torch. A mismatch fails the run."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from onnx_fp16.errors import InputError, VerificationError
from onnx_fp16.export.ties import FollowingTies
from onnx_fp16.libraries import explained
from onnx_fp16.progress import advance
from onnx_fp16.report import Report
from onnx_fp16.runtime.executor import installation
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples.graph_file import GraphFile, describe
from onnx_fp16.samples.lazy_feeds import Feeds
from onnx_fp16.verification.compare.error import relative_error

TOLERANCE = 1e-3
"""Both sides are fp32, and differ only in the order of their sums."""

_FLOOR = 1e-4


def check_export(graph: GraphFile, reference: Callable[[Feed], Feed], feeds: Feeds) -> float:
    """The worst error of the graph against torch on `feeds`. Raises VerificationError if it is too large.

    The graph's session is closed afterwards.
    """
    assert feeds, "an export is never passed unchecked"
    errors = []
    with graph:
        answers = graph.run_each(feeds)
        for done, feed in enumerate(feeds):
            advance("compare with torch", done, len(feeds))
            errors.append(_checked_error(graph, answers, reference, feed))
    return max(errors)


def _checked_error(graph: GraphFile, answers: Iterator[Feed], reference: Callable[[Feed], Feed], feed: Feed) -> float:
    with explained(f"The torch model does not run on inputs {describe(feed)}"):
        expected = reference(feed)
    try:
        actual = next(answers)
    except InputError as error:
        raise _failure(graph, math.inf, f"The exported {error}") from error
    gaps = _gaps(actual, expected)
    if any(gap > TOLERANCE for gap in gaps.values()) and (choices := graph.choices(feed)):
        with FollowingTies(choices):
            gaps = _gaps(actual, reference(feed))
    for name, gap in gaps.items():
        if gap > TOLERANCE:
            problem = f"The export differs from torch on inputs {describe(feed)}: {name} is off by {gap:.2g}"
            raise _failure(graph, gap, f"{problem}, and {TOLERANCE:g} is allowed.")
    return max(gaps.values(), default=0.0)


def _gaps(actual: Feed, expected: Feed) -> dict[str, float]:
    """The error of each output. One that torch gives for this feed alone was not traced."""
    return {name: export_error(actual[name], value) if name in actual else math.inf for name, value in expected.items()}


def export_error(actual: np.ndarray, expected: np.ndarray) -> float:
    return relative_error(expected, actual, atol=_FLOOR)


def _failure(graph: GraphFile, error: float, problem: str) -> VerificationError:
    advice = "A trace records one path through Python code, so look for a branch on a size, or for randomness."
    return VerificationError(
        Report(
            verdict="failed",
            source=graph.path.name,
            error=error,
            tolerance=TOLERANCE,
            failures=[f"{problem} {advice} Nothing was converted."],
            fp16_weight_share=0.0,
            fp16_flop_share=0.0,
            casts_added=0,
            runtime={"version": installation().version, "device": "cpu"},
            bytes_before=sum(path.stat().st_size for path in graph.path.parent.glob(f"{graph.path.name}*")),
            bytes_after=0,
        )
    )
