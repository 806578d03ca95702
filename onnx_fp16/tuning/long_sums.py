"""Where the target adds products up in the half type, finds which sums must be made in fp32.

The products that this search moves to fp32 still store their weights in the half type. Every product has some of the
error, and the longest have most. So where fp32 arithmetic costs little, as in a browser, the search only finds how long
a sum may be. If even the shortest are too long, everything is computed in fp32. Where fp32 would leave the tensor cores
idle, repair's own search picks among the products.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from onnx_fp16.precision.plan import Findings, Keep
from onnx_fp16.precision.rules.sums import sums_longer_than
from onnx_fp16.report.data import AIM
from onnx_fp16.tuning.bisection import Bisection
from onnx_fp16.tuning.partitions import Partition
from onnx_fp16.tuning.plan_runner import Measured, PlanRunner
from onnx_fp16.tuning.trials import Goal, OutOfRuns, Trials

_WORTHWHILE = 1.5  # Unless fp32 in all sums divides the error by this, the sums are not its cause.


def widen_long_sums(runner: PlanRunner, start: Measured) -> Findings:
    target, score = runner.planner.facts.target, start.comparison.score
    if target.terms_per_rounding is None or not start.comparison.lacks_margin:
        return start.findings
    if not target.has_tensor_cores and not runner.judge.backend.is_simulated:
        return _only_weights_in_half(runner, start.findings)  # Its runs are too slow for a search.
    trials = _SumTrials(runner, start, Goal(AIM, math.inf, runner.planner.config.repair_runs // 2))
    search = Bisection(trials)
    with suppress(OutOfRuns):
        # Joining regions would also mend faults that lie between the sums.
        search.floor = trials.score(_with_limit(trials, 0), join=False)
        if search.floor * _WORTHWHILE > score:
            return start.findings
        if not target.has_tensor_cores and search.floor > AIM:
            search.best = _only_weights_in_half(runner, start.findings)
        elif not target.has_tensor_cores:
            _limit_the_length(search)
        elif search.floor <= 1 < score:  # Otherwise repair weighs the sums against all else.
            search.best = _with_limit(trials, 0)
            search.keep_the_worst()
    return search.best


def _only_weights_in_half(runner: PlanRunner, findings: Findings) -> Findings:
    """Where the size of the file is what counts, fp32 arithmetic is cheaper than any weight in fp32."""
    target = runner.planner.facts.target
    keep = Keep("long sum", f"on {target.label}, {target.half.label} arithmetic is too inexact for this model")
    return findings.keeping({step.key: keep for step in runner.planner.steps if step.key not in findings.kept})


def _limit_the_length(search: Bisection) -> None:
    trials = search.trials
    lengths = {terms for terms in trials.planner.facts.terms.values() if terms}
    search.best = _with_limit(trials, 0)

    def is_enough(limit: int) -> bool:
        if trials.score(_with_limit(trials, limit), give_up_above=AIM) > AIM:
            return False
        search.best = _with_limit(trials, limit)
        return True

    bisect.bisect_left(sorted(lengths, reverse=True), True, key=is_enough)  # Each moves more to fp32 than the last.


def _with_limit(trials: Trials, limit: int) -> Findings:
    longer = sums_longer_than(trials.planner.facts, limit, or_unknown=True)
    return trials.findings.keeping({step.key: keep for step, keep in longer})


class _SumTrials(Trials):
    """Only products change their precision, and no weight does."""

    def __init__(self, runner: PlanRunner, start: Measured, goal: Goal) -> None:
        super().__init__(runner, start, goal)
        self._keeps = {step.key: keep for step, keep in sums_longer_than(self.planner.facts, 0, or_unknown=True)}
        products = (group for group in self.groups if not self._keeps.keys().isdisjoint(group.keys))
        self.groups = tuple(replace(group, weights=0.0, cost=group.cost - group.weights) for group in products)

    def keeping(self, exact: Iterable[Partition], with_rounded_weights: Iterable[Partition] = ()) -> Findings:
        keys = (key for part in exact for key in part.keys)
        return self.findings.keeping({key: self._keeps[key] for key in keys if key in self._keeps})
