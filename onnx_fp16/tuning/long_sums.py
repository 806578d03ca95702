"""Mends the error of sums that the target holds in the half type. No weight changes how it is stored.

Without tensor cores, as in a browser, the sums are first split into shorter ones. What is still too inexact is then
computed in fp32, which a pass may cost and a mere margin may not.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from onnx_fp16.precision.plan import Findings, Keep
from onnx_fp16.precision.planner import Planner
from onnx_fp16.precision.rules.sums import sum_in_fp32
from onnx_fp16.report.data import AIM
from onnx_fp16.tuning.bisection import BARELY, FOR_A_BARE_PASS, NO_WORSE, Bisection
from onnx_fp16.tuning.partitions import Partition
from onnx_fp16.tuning.plan_runner import Measured, PlanRunner
from onnx_fp16.tuning.trials import Goal, OutOfRuns, Trials

_HALVINGS = 3  # Of the target's longest sum. Then the other roundings are the larger error.
_WORTHWHILE = 1.5  # Unless fp32 arithmetic divides the error by this, that is not its cause.


def shorten_sums(runner: PlanRunner, start: Measured) -> Findings:
    """It treats all products alike, so it cannot fit the samples too closely."""
    sums, best, lowest = runner.planner.facts.target.half_sums, start.findings, start.comparison.score
    if not (sums and start.comparison.lacks_margin):
        return best
    trials = Trials(runner, start, Goal(AIM, 0.0, runner.planner.config.repair_runs))
    with suppress(OutOfRuns):
        for halvings in range(1, _HALVINGS + 1):
            shorter = best
            if sums.longest and (longest := sums.longest >> halvings) < (best.longest_sum or sums.longest):
                shorter = replace(best, longest_sum=longest)
            for findings in (shorter, _with_attention_in_fp32(trials, shorter)):
                if lowest <= AIM or findings == best:
                    continue
                score = trials.score(findings)
                if score * NO_WORSE < lowest or score <= BARELY < lowest:
                    best, lowest = findings, score
    return best


def _with_attention_in_fp32(trials: Trials, findings: Findings) -> Findings:
    """A product of two activations is not split. In fp32 it widens no weight, and as a rule is little of the work."""
    facts = trials.planner.facts
    keeps = {step.key: sum_in_fp32(facts, step) for step in facts.terms if not facts.is_layer(step)}
    part = Partition(tuple(group for group in trials.groups if group.keys[0] in keeps), 0.0)
    if part.cost > FOR_A_BARE_PASS or not trials.leaves_enough_work([part]):
        return findings
    return findings.keeping({key: keep for key, keep in keeps.items() if key not in findings.kept})


def widen_arithmetic(runner: PlanRunner, start: Measured) -> Findings:
    """Finds which products must compute in fp32. Where a file's size is what counts, other nodes may too."""
    target, score = runner.planner.facts.target, start.comparison.score
    if target.half_sums is None or not start.comparison.is_unsafe:
        return start.findings
    goal = Goal(AIM, math.inf, runner.planner.config.repair_runs // 2)
    trials = _WithRoundedWeights(runner, start, goal, only_sums=target.has_tensor_cores)
    search = Bisection(trials)
    with suppress(OutOfRuns):
        all_in_fp32 = trials.keeping([search.whole])
        search.floor = trials.score(all_in_fp32, join=False)  # Joining regions would mend what lies between the sums.
        # Otherwise some weights are to blame, and repair weighs them against all else.
        if search.floor * _WORTHWHILE <= score and search.floor <= 1:
            search.best = all_in_fp32
            search.keep_the_worst()
    return search.best


def only_weights_in_half(planner: Planner, findings: Findings) -> Findings:
    target = planner.facts.target
    keep = Keep(
        "inexact arithmetic", f"on {target.label}, {target.half.label} arithmetic is too inexact for this model"
    )
    return findings.keeping({step.key: keep for step in planner.steps if step.key not in findings.kept})


class _WithRoundedWeights(Trials):
    """Nodes change their precision, and no weight does."""

    def __init__(self, runner: PlanRunner, start: Measured, goal: Goal, only_sums: bool) -> None:
        super().__init__(runner, start, goal)
        facts = self.planner.facts
        self._keeps = {step.key: sum_in_fp32(facts, step) for step in facts.terms}
        if not only_sums:
            self._keeps = {**only_weights_in_half(self.planner, Findings()).kept, **self._keeps}
        self._keeps = {key: keep for key, keep in self._keeps.items() if key not in self.findings.kept}
        groups = (group for group in self.groups if not self._keeps.keys().isdisjoint(group.keys))
        self.groups = tuple(replace(group, weights=0.0, cost=group.cost - group.weights) for group in groups)

    def keeping(self, exact: Iterable[Partition], with_rounded_weights: Iterable[Partition] = ()) -> Findings:
        keys = (key for part in exact for key in part.keys)
        return self.findings.keeping({key: self._keeps[key] for key in keys if key in self._keeps})
