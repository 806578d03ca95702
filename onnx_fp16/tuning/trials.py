"""Runs the plans that a search wants to try, for as long as its goal allows."""

from __future__ import annotations

import math
import time
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from onnx_fp16.config import tolerance_of
from onnx_fp16.precision.plan import Findings, Keep, Plan
from onnx_fp16.progress import advance
from onnx_fp16.report.text import figure_text, share_text
from onnx_fp16.tuning.partitions import NodeGroup, Partition, find_groups
from onnx_fp16.tuning.plan_runner import Measured, PlanRunner
from onnx_fp16.tuning.proxies import Proxy, find_proxies
from onnx_fp16.verification.amplification import WIDEST_SPREAD
from onnx_fp16.verification.comparison import Comparison
from onnx_fp16.verification.rows import hardest_rows, with_a_typical_one
from onnx_fp16.verification.sample import Sample

HARDEST = 6
"""A search runs only so many samples, those with the highest error at its start."""
_HARDEST_IF_AMPLIFIED = 16  # Each is amplified at other nodes. It is also the most rows of one sample.
_SHARE_MARGIN = 0.01  # The check measures the work on another sample than the search does.
_OWN_PROXY = 0.04  # A part of at least this cost is measured on both samples.


class OutOfRuns(Exception):
    """The budget of runs is spent, or the time is up."""


@dataclass(frozen=True)
class Goal:
    """What one search is for."""

    score: float
    """The score to get down to, where 1 is the tolerance."""
    cost: float
    """The most that may go to fp32 for that, where all weights cost 1 and all matrix work costs 1."""
    runs: int
    """The most plans that may be tried."""


class Trials:
    def __init__(self, runner: PlanRunner, start: Measured, goal: Goal) -> None:
        self._runner, self.goal, self.runs = runner, goal, 0
        self.planner, self.judge = runner.planner, runner.judge
        self.findings, first = start
        self._first_plan = self.planner.plan(self.findings)
        self.groups = find_groups(self.planner, self._first_plan, runner.workload.work, runner.idle)
        self._half_work = sum(group.half_work for group in self.groups)
        self._half_weights = sum(group.weights for group in self.groups)  # A search may narrow its groups later.
        self.start_score = first.score
        self._best, self._start = _Standing(first.score, 0.0), time.monotonic()
        self._measured: dict[tuple[tuple[NodeGroup, ...], bool], Partition] = {}
        self._comparisons: dict[Hashable, Comparison] = {}
        self._first = first
        # Rollouts and probes are long, and more fp32 does not spoil one that passed. The final check runs them all.
        needed = [sample for sample, score in first.scores().items() if score > 1 or not sample.is_derived]
        self.headroom, self.amplifies = first.headroom, first.headroom > 1
        needed = with_a_typical_one(needed, _HARDEST_IF_AMPLIFIED if self.amplifies else HARDEST)
        self._all_samples = hardest_rows(self.judge, needed, first.row_scores, _HARDEST_IF_AMPLIFIED)
        if first.fault:
            self._all_samples = self.judge.evidence.everything
        elif self._all_samples != needed:
            self._first = runner.compare(self._first_plan, self._all_samples, math.inf)

    @property
    def runs_left(self) -> int:
        return self.goal.runs - self.runs

    @property
    def measured(self) -> Iterable[Partition]:
        """Those that were measured alone so far."""
        return self._measured.values()

    def leaves_enough_work(self, parts: Iterable[Partition]) -> bool:
        """Whether `min_fp16_share` is still met with these parts in fp32."""
        least = self.planner.config.min_fp16_share
        lost = sum(group.half_work for part in parts for group in part.groups)
        return not least or not lost or self._half_work - lost >= least + _SHARE_MARGIN

    def measure_alone(self, groups: Sequence[NodeGroup], within: Partition, weights_only: bool = False) -> Partition:
        """The error of these groups in the half type, with all others in fp32. They are a part of the part `within`.

        With `weights_only` they compute in fp32 too, but from rounded weights.
        """
        key = (tuple(groups), weights_only)
        if key not in self._measured:
            self._measured[key] = self._measure(groups, within, weights_only)
        return self._measured[key]

    def _measure(self, groups: Sequence[NodeGroup], within: Partition, weights_only: bool) -> Partition:
        part, inside = Partition(tuple(groups), 0.0), set(groups)
        others = Partition(tuple(group for group in self.groups if group not in inside), 0.0)
        plan = self.planner.plan(self.keeping([others], [part] if weights_only else []), join=False)
        if within.proxy and (weights_only or part.cost < _OWN_PROXY):
            score = within.proxy.factor * self._run(plan, [within.proxy.sample]).score
            return replace(within, groups=part.groups, score=score)

        comparison = self._run(plan, self._measured_on)
        factors = {proxy.sample: proxy.factor for proxy in self._proxies}
        scores = {sample: factors.get(sample, 1.0) * score for sample, score in comparison.scores().items()}
        worst = max(scores.values(), default=comparison.score)
        best = min(scores.values(), default=worst)
        if self.amplifies and len(scores) == 1 and comparison.row_scores:  # Its own rows then show the spread.
            ((sample, rows),) = comparison.row_scores.items()
            best = factors.get(sample, 1.0) * float(rows.min())
        spread = min(worst / best, WIDEST_SPREAD) if 0 < best < math.inf else 1
        proxy = max(self._proxies, key=lambda proxy: scores.get(proxy.sample, 0.0), default=None) if scores else None
        return Partition(part.groups, worst, spread, proxy)

    @cached_property
    def _proxies(self) -> list[Proxy]:
        # The spread between samples takes twice the time to measure, and serves only a search at any cost.
        # A probe or a rollout differs from the samples by design, and shows no amplifier.
        worst = next(iter(self._first.scores()), None)
        with_best = self.goal.cost == math.inf and (self.amplifies or not (worst and worst.is_derived))
        return find_proxies(self._runner, self._first_plan, self._first, self._all_samples, with_best)

    @property
    def _measured_on(self) -> list[Sample]:
        return [proxy.sample for proxy in self._proxies] or self._all_samples

    def floor(self, findings: Findings) -> float:
        """The score of a plan with all that can be in fp32. If that is all of the model, any sample shows it."""
        config = self.planner.config
        if self.planner.allowed or self.planner.half_io or config.float_weights or config.optimization_level > 1:
            return self.score(findings)
        return self._run(self.planner.plan(findings), self._measured_on).score

    def score(self, findings: Findings, give_up_above: float = math.inf, join: bool = True) -> float:
        """On every sample. `join` is the planner's."""
        plan = self.planner.plan(findings, join)
        comparison = self._run(plan, self._all_samples, give_up_above)
        if len(comparison.by_sample) == len(self._all_samples):
            in_fp32 = sum(
                group.weights for group in self.groups if (keep := plan.kept.get(group.keys[0])) and keep.exact
            )
            self._best = min(self._best, _Standing(comparison.score, in_fp32), key=_Standing.rank)
        elif comparison.by_sample:  # The sample that ended this trial is the likeliest to end the next.
            culprit = next(iter(comparison.scores()))
            self._all_samples = sorted(self._all_samples, key=lambda sample: sample is not culprit)
        return comparison.score

    def keeping(self, exact: Iterable[Partition], with_rounded_weights: Iterable[Partition] = ()) -> Findings:
        """The findings, with all these parts computing in fp32. Only the `exact` ones store their weights in it."""
        kept: dict[str, Keep] = {}
        for part in with_rounded_weights:
            kept |= dict.fromkeys(part.keys, Keep("repair", self._reason(part), all_digits=True))
        for part in exact:
            kept |= dict.fromkeys(part.keys, Keep("repair", self._reason(part), exact=True, all_digits=True))
        return self.findings.keeping(kept)

    def _reason(self, part: Partition) -> str:
        error = part.score * tolerance_of(self.judge.config)
        harm = f"an error of {error:.1e}" if math.isfinite(error) else "NaN, infinity or another shape"
        count = len(part.keys)
        what = "this node" if count == 1 else f"its group of {count} nodes"
        return f"in {self.planner.facts.half.label}, {what} alone gives {harm}"

    def _run(self, plan: Plan, samples: Sequence[Sample], give_up_above: float = math.inf) -> Comparison:
        if self.runs >= self.goal.runs or self._runner.deadline.has_passed():
            raise OutOfRuns
        advance(f"repair: {self._state()}", self.runs, self.goal.runs)
        self.runs += 1
        self._runner.trials += 1
        key = (plan.decisions(), frozenset(samples), give_up_above)  # Two findings can give one plan.
        if key not in self._comparisons:
            self._comparisons[key] = self._runner.compare(plan, samples, give_up_above)
        return self._comparisons[key]

    def _state(self) -> str:
        error = figure_text(self._best.score * tolerance_of(self.judge.config))
        share = share_text(max(self._half_weights - self._best.weights_in_fp32, 0))
        state = f"best error {error} with {share} of the weights in {self.planner.facts.half.label}"
        if not self.runs:
            return state
        for_all_runs = (time.monotonic() - self._start) / self.runs * self.runs_left
        return f"{state}, at most {min(for_all_runs, self._runner.deadline.seconds_left):.0f} s left"


class _Standing(NamedTuple):
    """How good a plan is, as the progress shows it."""

    score: float
    weights_in_fp32: float

    def rank(self) -> tuple[float, float]:
        """Among those that pass, only the weights count."""
        return max(self.score, 1), self.weights_in_fp32
