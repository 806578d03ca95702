"""Runs the plans that repair wants to try, within its budget."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from onnx import ModelProto

from onnx_fp16.precision.plan import Findings, Keep, Plan
from onnx_fp16.precision.planner import Planner
from onnx_fp16.progress import advance
from onnx_fp16.tuning.deadline import Deadline
from onnx_fp16.tuning.pieces import Piece, Unit, find_units
from onnx_fp16.verification.evidence import Sample
from onnx_fp16.verification.judge import Judge
from onnx_fp16.verification.outcome import Outcome
from onnx_fp16.verification.workload import measure_work

ApplyPlan = Callable[[Plan], ModelProto]


class OutOfRuns(Exception):
    """The budget of runs is spent, or the time is up."""


@dataclass(frozen=True)
class Bench:
    """What every search needs to try a plan."""

    planner: Planner
    judge: Judge
    apply: ApplyPlan
    deadline: Deadline


class Trials:
    def __init__(self, bench: Bench, findings: Findings, first: Outcome) -> None:
        """`first` is the outcome of the plan that is made from `findings` alone."""
        planner, judge = bench.planner, bench.judge
        self.planner, self.findings, self.judge, self.apply = planner, findings, judge, bench.apply
        self._deadline = bench.deadline
        self.units = find_units(planner, planner.plan(findings), measure_work(judge, planner.flow))
        self.budget, self.runs = planner.config.repair_runs, 0
        if first.fault:
            self._all_samples = self._worst_and_best = judge.evidence.everything
            return
        scores = first.scores()
        # Rollouts and probes are long, and more fp32 does not spoil one that passed. The final check runs them all.
        self._all_samples = [sample for sample, score in scores.items() if score > 1 or not sample.is_derived]
        with_error = [sample for sample in self._all_samples if scores[sample] > 0]
        self._worst_and_best = list(dict.fromkeys(with_error[:1] + with_error[-1:]))
        if first.pooled_score > max(scores.values()):  # A gate may need all the rows to see the damage.
            self._worst_and_best = self._all_samples

    @property
    def runs_left(self) -> int:
        return self.budget - self.runs

    def measure_alone(self, units: Sequence[Unit], weights_only: bool = False) -> Piece:
        """The error of these units in the half type, with all others in fp32.

        With `weights_only` they compute in fp32 too, but from rounded weights.
        """
        inside = set(units)
        others = Piece(tuple(unit for unit in self.units if unit not in inside), 0.0)
        with_rounded_weights = [Piece(tuple(units), 0.0)] if weights_only else []
        plan = self.planner.plan(self.keeping([others], with_rounded_weights), join=False)
        outcome = self._run(plan, self._worst_and_best)
        best = max(min(outcome.scores().values(), default=outcome.score), outcome.pooled_score)
        return Piece(tuple(units), outcome.score, best)

    def score(self, findings: Findings, give_up_above: float = math.inf) -> float:
        """On every sample."""
        return self._run(self.planner.plan(findings), self._all_samples, give_up_above).score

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
        if self.runs >= self.budget or self._deadline.has_passed():
            raise OutOfRuns
        advance("repair", self.runs, self.budget)
        self.runs += 1
        return self.judge.compare(self.apply(plan), samples, give_up_above)
