"""Runs the plans that repair wants to try, within its budget."""

from __future__ import annotations

import math
import time
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from onnx_fp16.precision.plan import Findings, Keep, Plan
from onnx_fp16.progress import advance
from onnx_fp16.report.text import figure_text, share_text
from onnx_fp16.tuning.bench import Bench
from onnx_fp16.tuning.gauges import Gauge, find_gauges
from onnx_fp16.tuning.pieces import Piece, Unit, find_units
from onnx_fp16.verification.evidence import Sample
from onnx_fp16.verification.outcome import Outcome

_WIDEST_SPREAD = 8
_OWN_GAUGE = 0.04  # A piece of at least this cost is measured on both samples.


class OutOfRuns(Exception):
    """The budget of runs is spent, or the time is up."""


class Trials:
    def __init__(self, bench: Bench, findings: Findings, first: Outcome) -> None:
        """`first` is the outcome of the plan that is made from `findings` alone."""
        self._bench, self.findings = bench, findings
        self.planner, self.judge = bench.planner, bench.judge
        self._first_plan = self.planner.plan(findings)
        self.units = find_units(self.planner, self._first_plan, bench.workload.work)
        self.budget, self.runs = self.planner.config.repair_runs, 0
        self.measures_spread = True
        """If false, pieces are measured on the worst sample alone, in half the time. Set it before any is measured."""
        self._best, self._start = _Standing(first.score, 0.0), time.monotonic()
        self._measured: dict[tuple[tuple[Unit, ...], bool], Piece] = {}
        self._outcomes: dict[Hashable, Outcome] = {}
        self._first = first
        # Rollouts and probes are long, and more fp32 does not spoil one that passed. The final check runs them all.
        needed = [sample for sample, score in first.scores().items() if score > 1 or not sample.is_derived]
        self._all_samples = self.judge.evidence.everything if first.fault else needed

    @property
    def runs_left(self) -> int:
        return self.budget - self.runs

    def measure_alone(self, units: Sequence[Unit], within: Piece, weights_only: bool = False) -> Piece:
        """The error of these units in the half type, with all others in fp32. They are a part of the piece `within`.

        With `weights_only` they compute in fp32 too, but from rounded weights.
        """
        key = (tuple(units), weights_only)
        if key not in self._measured:
            self._measured[key] = self._measure(units, within, weights_only)
        return self._measured[key]

    def _measure(self, units: Sequence[Unit], within: Piece, weights_only: bool) -> Piece:
        piece, inside = Piece(tuple(units), 0.0), set(units)
        others = Piece(tuple(unit for unit in self.units if unit not in inside), 0.0)
        plan = self.planner.plan(self.keeping([others], [piece] if weights_only else []), join=False)
        if within.gauge and (weights_only or piece.cost < _OWN_GAUGE):
            score = within.gauge.factor * self._run(plan, [within.gauge.sample]).score
            return replace(within, units=piece.units, score=score)

        outcome = self._run(plan, self._measured_on)
        factors = {gauge.sample: gauge.factor for gauge in self._gauges}
        scores = {sample: factors.get(sample, 1.0) * score for sample, score in outcome.scores().items()}
        worst = max([*scores.values(), outcome.pooled_score]) if scores else outcome.score
        best = max(min(scores.values(), default=worst), outcome.pooled_score)
        spread = min(worst / best, _WIDEST_SPREAD) if 0 < best < math.inf else 1
        gauge = max(self._gauges, key=lambda gauge: scores.get(gauge.sample, 0.0), default=None) if scores else None
        return Piece(piece.units, worst, spread, gauge)

    @cached_property
    def _gauges(self) -> list[Gauge]:
        return find_gauges(
            self._bench, self._first_plan, self._first, self._all_samples, with_best=self.measures_spread
        )

    @property
    def _measured_on(self) -> list[Sample]:
        return [gauge.sample for gauge in self._gauges] or self._all_samples

    def floor(self, findings: Findings) -> float:
        """The score of a plan with all that can be in fp32. If that is all of the model, any sample shows it."""
        config = self.planner.config
        if self.planner.allowed or self.planner.half_io or config.weights_precision or config.optimization_level > 1:
            return self.score(findings)
        return self._run(self.planner.plan(findings), self._measured_on).score

    def score(self, findings: Findings, give_up_above: float = math.inf, join: bool = True) -> float:
        """On every sample. `join` is the planner's."""
        plan = self.planner.plan(findings, join)
        outcome = self._run(plan, self._all_samples, give_up_above)
        if len(outcome.by_sample) == len(self._all_samples):
            in_fp32 = sum(unit.weights for unit in self.units if (keep := plan.kept.get(unit.keys[0])) and keep.exact)
            self._best = min(self._best, _Standing(outcome.score, in_fp32), key=_Standing.rank)
        return outcome.score

    def keeping(self, exact: Iterable[Piece], with_rounded_weights: Iterable[Piece] = ()) -> Findings:
        """The findings, with all these pieces computing in fp32. Only the `exact` ones store their weights in it."""
        kept: dict[str, Keep] = {}
        for piece in with_rounded_weights:
            kept |= dict.fromkeys(piece.keys, Keep("repair", self._reason(piece)))
        for piece in exact:
            kept |= dict.fromkeys(piece.keys, Keep("repair", self._reason(piece), exact=True))
        return self.findings.keeping(kept)

    def _reason(self, piece: Piece) -> str:
        error = piece.score * self.judge.config.tolerance
        harm = f"an error of {error:.1e}" if math.isfinite(error) else "NaN, infinity or another shape"
        count = len(piece.keys)
        what = "this node" if count == 1 else f"its group of {count} nodes"
        return f"in {self.planner.facts.half.label}, {what} alone gives {harm}"

    def _run(self, plan: Plan, samples: Sequence[Sample], give_up_above: float = math.inf) -> Outcome:
        if self.runs >= self.budget or self._bench.deadline.has_passed():
            raise OutOfRuns
        advance(f"repair: {self._state()}", self.runs, self.budget)
        self.runs += 1
        key = (plan.decisions(), tuple(samples), give_up_above)  # Joining regions can make one plan of two findings.
        if key not in self._outcomes:
            self._outcomes[key] = self._bench.outcome(plan, samples, give_up_above)
        return self._outcomes[key]

    def _state(self) -> str:
        error = figure_text(self._best.score * self.judge.config.tolerance)
        share = share_text(max(sum(unit.weights for unit in self.units) - self._best.weights_in_fp32, 0))
        state = f"best error {error} with {share} of the weights in {self.planner.facts.half.label}"
        if not self.runs:
            return state
        for_all_runs = (time.monotonic() - self._start) / self.runs * self.runs_left
        return f"{state}, at most {min(for_all_runs, self._bench.deadline.seconds_left):.0f} s left"


class _Standing(NamedTuple):
    """How good a plan is, as the progress shows it."""

    score: float
    weights_in_fp32: float

    def rank(self) -> tuple[float, float]:
        """Among those that pass, only the weights count."""
        return max(self.score, 1), self.weights_in_fp32
