"""Finds the least input that still shows a model's error, since a search runs it many times."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from itertools import islice
from typing import NamedTuple

from onnx_fp16.precision.plan import Plan
from onnx_fp16.samples.scenario import Recurrence
from onnx_fp16.tuning.plan_runner import PlanRunner
from onnx_fp16.verification.comparison import Comparison
from onnx_fp16.verification.rows import single_rows
from onnx_fp16.verification.sample import Sample

_AS_GOOD = 0.75  # A sample whose score is within this factor of another's can take its place.
_WORTH_SHRINKING = 1e8  # Multiply-adds of one run.
_MOST_ROWS = 4


class Proxy(NamedTuple):
    """A sample that partitions are measured on, in place of all samples."""

    sample: Sample
    factor: float
    """Takes a score on it to the one to expect on the whole batch, if it is one row of that, or on the whole run."""


def find_proxies(
    runner: PlanRunner, plan: Plan, first: Comparison, samples: Sequence[Sample], with_best: bool
) -> list[Proxy]:
    """The worst of the samples and the best, or a row of each that shows as much. `first` is the plan's comparison.

    The list is empty if no one sample shows the fault.
    """
    if first.fault:
        return []
    scores = {sample: score for sample, score in first.scores().items() if sample in samples}
    chosen = _worst_and_best({sample: score for sample, score in scores.items() if score > 0})
    chosen = chosen if with_best else chosen[:1]
    return [_least_of(runner, plan, sample, scores[sample]) for sample in chosen]


def _least_of(runner: PlanRunner, plan: Plan, sample: Sample, score: float) -> Proxy:
    if isinstance(sample.scenario, Recurrence):
        return _fewest_steps(runner, plan, sample, sample.scenario, score)
    if sum(runner.workload.work.values()) < _WORTH_SHRINKING:
        return Proxy(sample, 1.0)
    return _one_row_if_possible(runner, plan, sample, score)


def _fewest_steps(runner: PlanRunner, plan: Plan, sample: Sample, whole: Recurrence, score: float) -> Proxy:
    """The first windows in which the run fails, or is nearly as far off as it gets."""
    maker, feed, expected = runner.judge.evidence.maker, sample.feed.load(), sample.expected.load()
    for count in range(1, len(whole.window_ends) if math.isfinite(score) else 0):
        windows = {name: each[:count] for name, each in expected.items()}
        short = maker.derived(sample.name, feed, windows, whole.first_windows(count))
        own = runner.compare(plan, [short], math.inf).score
        if min(_AS_GOOD * score, 1) < own < math.inf:
            return Proxy(short, score / own)
    return Proxy(sample, 1.0)


def _worst_and_best(scores: Mapping[Sample, float]) -> list[Sample]:
    """The smallest sample that shows the fault nearly as the worst does, and the same for the best."""
    if not scores:
        return []
    worst, best = max(scores.values()), min(scores.values())
    bad = [sample for sample, score in scores.items() if score >= _AS_GOOD * worst]
    good = [sample for sample, score in scores.items() if score * _AS_GOOD <= best]
    return list(dict.fromkeys(min(samples, key=lambda sample: sample.elements) for samples in (bad, good)))


def _one_row_if_possible(runner: PlanRunner, plan: Plan, sample: Sample, score: float) -> Proxy:
    with closing(single_rows(runner.judge, sample)) as rows:
        for row in islice(rows, _MOST_ROWS):
            own = runner.compare(plan, [row], math.inf).scores().get(row, 0.0)
            if own >= _AS_GOOD * score and math.isfinite(own) == math.isfinite(score):
                return Proxy(row, score / own if math.isfinite(score) else 1.0)
    return Proxy(sample, 1.0)
