"""Moves nodes to fp32 until a model is within its tolerance, and further as long as that is cheap.

The known causes, a state and a long sum, are tried first.
All else is one search, `bisection.py`, towards a goal that follows from the error.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress

from onnx_fp16.precision.mixed import LEFT
from onnx_fp16.precision.plan import Findings
from onnx_fp16.precision.work import in_half, matrix_steps
from onnx_fp16.report.data import AIM
from onnx_fp16.tuning.bisection import BARELY, FOR_A_BARE_PASS, NEARLY_FREE, Bisection
from onnx_fp16.tuning.grids import keep_all_before_grids
from onnx_fp16.tuning.long_sums import shorten_sums, widen_arithmetic
from onnx_fp16.tuning.plan_runner import Measured, PlanRunner
from onnx_fp16.tuning.state_updates import keep_state_updates
from onnx_fp16.tuning.trials import HARDEST, Goal, OutOfRuns, Trials

# Costs, where all weights are 1 and all matrix work is 1.
_FOR_A_HARD_PROBE = 0.005
_ROUNDS = 2
_QUICK = 0.02  # Nominal seconds. Only a probe this quick is worth a search for more than a pass.


def repair(runner: PlanRunner, start: Measured, wants_margin: bool) -> Measured:
    """The best that was found, whether or not it is within the tolerance. That may be `start` itself.

    Without `wants_margin`, it stops as soon as the model is within the tolerance.
    """
    mends = (keep_state_updates, widen_arithmetic, _for_the_samples, *[_for_other_samples] * _ROUNDS, _for_the_probes)
    best = start
    for mend in mends:
        if best.comparison.score <= 1 and not wants_margin:
            break
        best = _mended(runner, best, mend)
    return best


def first_aid(runner: PlanRunner, start: Measured) -> Measured:
    """The mends that come before `repair`, since they cost next to nothing and cannot fit the samples too closely."""
    return _mended(runner, _mended(runner, start, keep_all_before_grids), shorten_sums)


def _mended(runner: PlanRunner, start: Measured, mend: Callable[[PlanRunner, Measured], Findings]) -> Measured:
    findings = mend(runner, start)
    if findings is start.findings:
        return start
    measured = runner.measure(findings, start.comparison)
    return measured if measured.comparison.score <= 1 or start.comparison.score > 1 else start


def _for_the_samples(runner: PlanRunner, start: Measured) -> Findings:
    planner, score, runs = runner.planner, start.comparison.score, runner.planner.config.repair_runs
    if not start.comparison.lacks_margin:
        return start.findings
    if any(in_half(planner.flow, step, planner.facts.half) for step in matrix_steps(planner.flow, planner.facts.half)):
        # The model was converted before, and this is why its ends were left in fp32.
        return start.findings.keeping({step.key: LEFT for step in planner.steps})
    if start.comparison.is_unsafe:
        return _reach(runner, start, Goal(AIM, math.inf, runs))
    return _reach(runner, start, Goal(AIM, FOR_A_BARE_PASS if score > BARELY else NEARLY_FREE, runs // 4))


def _for_other_samples(runner: PlanRunner, start: Measured) -> Findings:
    """A search runs only the hardest samples. With its result, others may be the hardest.

    Among synthetic samples one scale can hide all others, so there a risk to later rows is reason enough.
    """
    comparison = start.comparison
    is_needed = comparison.is_unsafe if comparison.evidence.origin == "synthetic" else comparison.score > 1
    is_within_reach = is_needed and comparison.score < math.inf and start.findings.kept
    has_others = sum(map(len, start.comparison.row_scores.values())) > HARDEST
    return _for_the_samples(runner, start) if is_within_reach and has_others else start.findings


def _for_the_probes(runner: PlanRunner, start: Measured) -> Findings:
    """A probe that is off by less than it may be is mended where that is cheap. Otherwise it becomes a warning."""
    probes = [sample for sample in start.comparison.missed if sample.change and sample.seconds < _QUICK]
    goal = Goal(BARELY, _FOR_A_HARD_PROBE, runner.planner.config.repair_runs // 6)
    if not probes or start.comparison.score > 1:
        return start.findings
    return _reach(runner, Measured(start.findings, start.comparison.without_leeway(probes)), goal)


def _reach(runner: PlanRunner, start: Measured, goal: Goal) -> Findings:
    search = Bisection(Trials(runner, start, goal))
    with suppress(OutOfRuns):
        if goal.cost == math.inf:
            search.at_any_cost()
        else:
            search.within_cost()
        search.round_the_last_weights()
        search.undo_idle_splits()
    return search.best
