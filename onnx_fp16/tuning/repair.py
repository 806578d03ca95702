"""Finds the cheapest set of nodes whose return to fp32 brings a model within its tolerance.

1. Locate: bisect the graph, measuring the error of each piece when it alone is in fp16.
2. Choose: rank the pieces by error for their cost, and find how many of the first must go to fp32.
3. Take back: try each chosen piece in fp16 again, or at least its weights.

Locating sees only the worst sample. What is chosen must then hold on all the others.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from onnx import ModelProto

from onnx_fp16.precision.plan import Findings, Keep, Plan
from onnx_fp16.precision.planner import Planner
from onnx_fp16.progress import advance
from onnx_fp16.runtime.evidence import Sample
from onnx_fp16.runtime.judge import Judge, Outcome
from onnx_fp16.runtime.workload import measure_work
from onnx_fp16.tuning.pieces import Piece, Unit, find_units

AIM = 0.5
"""Of the tolerance. Other inputs will be worse than the samples."""

_DEAREST_MARGIN = 0.75  # In cost, where a whole model is 2. Beyond it, passing has to do.
_LOCATING = 0.6  # Of the budget.
_UNBOUNDED = 1e6  # Stands for the score of a NaN.


@dataclass(frozen=True)
class Repaired:
    findings: Findings
    """The best that was found, whether or not it passes."""
    runs: int


class _OutOfRuns(Exception):
    pass


def repair(
    planner: Planner, findings: Findings, judge: Judge, realise: Callable[[Plan], ModelProto], failed: Outcome
) -> Repaired:
    search = _Search(planner, findings, judge, realise, failed)
    with suppress(_OutOfRuns):
        search.run()
    return Repaired(search.best, search.runs)


class _Search:
    def __init__(
        self, planner: Planner, findings: Findings, judge: Judge, realise: Callable[[Plan], ModelProto], failed: Outcome
    ) -> None:
        self.planner, self.findings, self.judge, self.realise = planner, findings, judge, realise
        self.units = find_units(planner, planner.plan(findings), measure_work(judge, planner.flow))
        self.samples = failed.ranked() if not failed.fault else [*judge.evidence.samples, *judge.evidence.probes]
        self.seen = self.samples if failed.fault else self.samples[:1]
        self.budget, self.runs, self.aim = planner.config.repair_runs, 0, AIM
        self.start = failed.score
        self.trials = [(failed.score, 0.0, findings)]
        """Score, cost and findings of what was judged on every sample."""

    @property
    def best(self) -> Findings:
        return min(self.trials, key=lambda trial: (max(trial[0], self.aim), trial[1]))[2]

    def run(self) -> None:
        whole = Piece(self.units, self.start)
        floor = self.judged([whole], [])
        if floor > 1 or not self.units:
            return  # What is left in fp16 is so because the user asked for it.
        self.aim = max(AIM, (floor + 1) / 2 if floor > AIM / 2 else 0)
        pieces = sorted(self.locate(whole, floor), key=lambda piece: -self.energy(piece, floor) / piece.cost)
        scores = {0: self.start, len(pieces): floor}

        def fewest(aim: float) -> int:
            def suffices(count: int) -> bool:
                if count not in scores:
                    scores[count] = self.judged(pieces[:count], [], give_up_above=max(aim, 1))
                return scores[count] <= aim

            return bisect.bisect_left(range(len(pieces)), True, key=suffices)

        count = fewest(self.aim)
        if sum(piece.cost for piece in pieces[:count]) > _DEAREST_MARGIN:
            passing = fewest(1.0)
            if sum(piece.cost for piece in pieces[passing:count]) > _DEAREST_MARGIN:
                count, self.aim = passing, 1.0
        self.take_back(pieces[:count])

    def locate(self, whole: Piece, floor: float) -> list[Piece]:
        pieces = [whole]
        while self.runs + 2 <= self.budget * _LOCATING:
            # Splitting gains most where a piece is both harmful and dear.
            harmful = [
                piece for piece in pieces if len(piece.units) > 1 and self.energy(piece, floor) > (self.aim / 10) ** 2
            ]
            if not harmful:
                break
            piece = max(harmful, key=lambda piece: self.energy(piece, floor) * piece.cost)
            at = pieces.index(piece)
            pieces[at : at + 1] = [Piece(units, self.alone(units)) for units in piece.halves()]
        return pieces

    def energy(self, piece: Piece, floor: float) -> float:
        """Independent rounding errors add up in squares."""
        return max(min(piece.score, _UNBOUNDED) ** 2 - floor**2, 0.0)

    def take_back(self, exact: list[Piece]) -> None:
        widened: list[Piece] = []
        pending = list(exact)
        while pending:
            piece = max(pending, key=lambda piece: piece.cost)
            pending.remove(piece)
            others = [other for other in exact if other is not piece]
            if self.holds(others, widened):
                exact = others
            elif len(piece.units) > 1 and self.budget - self.runs > 2 * len(pending):
                halves = [Piece(units, piece.score) for units in piece.halves()]
                exact, pending = others + halves, pending + halves
            elif any(unit.weights > 1e-3 for unit in piece.units) and self.holds(others, [*widened, piece]):
                exact = others
                widened.append(piece)

    def holds(self, exact: Sequence[Piece], widened: Sequence[Piece]) -> bool:
        return self.judged(exact, widened, give_up_above=self.aim) <= self.aim

    def judged(self, exact: Sequence[Piece], widened: Sequence[Piece], give_up_above: float = math.inf) -> float:
        """The score on every sample, with these pieces in fp32."""
        findings = self.findings.keeping(self.reasons(widened, False) | self.reasons(exact, True))
        outcome = self.trial(self.planner.plan(findings), self.samples, give_up_above)
        if len(outcome.by_sample) == len(self.samples):
            cost = sum(piece.cost for piece in exact) + sum(
                piece.cost - sum(unit.weights for unit in piece.units) / 2 for piece in widened
            )
            self.trials.append((outcome.score, cost, findings))
        return outcome.score

    def alone(self, units: Sequence[Unit]) -> float:
        inside = set(units)
        rest = Piece(tuple(unit for unit in self.units if unit not in inside), 0.0)
        return self.trial(
            self.planner.plan(self.findings.keeping(self.reasons([rest], True)), join=False), self.seen
        ).score

    def trial(self, plan: Plan, samples: Sequence[Sample], give_up_above: float = math.inf) -> Outcome:
        if self.runs >= self.budget:
            raise _OutOfRuns
        advance("repair", self.runs, self.budget)
        self.runs += 1
        return self.judge.compare(self.realise(plan), samples, give_up_above)

    def reasons(self, pieces: Iterable[Piece], exact: bool) -> dict[str, Keep]:
        kept: dict[str, Keep] = {}
        for piece in pieces:
            error = piece.score * self.judge.config.tolerance
            harm = f"an error of {error:.1e}" if math.isfinite(error) else "NaN, infinity or another shape"
            kept |= dict.fromkeys(
                piece.keys, Keep("repair", f"in fp16 the part of the graph that it is in gives {harm}", exact)
            )
        return kept
