"""Finds the cheapest set of nodes whose return to fp32 brings a model within its tolerance.

1. Locate: bisect the graph, measuring the error of each piece when it alone is in fp16.
2. Choose: rank the pieces by error for their cost, and find how many of the first must go to fp32.
3. Take back: try each chosen piece in fp16 again, or half of it, or at least its weights.

Pieces are measured on two samples. What is chosen must then hold on all the others. All figures are
the judge's scores, on which 1 is the tolerance.
"""

from __future__ import annotations

import bisect
import math
from contextlib import suppress
from dataclasses import dataclass

from onnx_fp16.precision.mixed import LEFT
from onnx_fp16.precision.plan import Findings
from onnx_fp16.precision.planner import Planner
from onnx_fp16.precision.work import in_half, matrix_steps
from onnx_fp16.runtime.judge import Judge, Outcome
from onnx_fp16.tuning.pieces import Piece, total_cost
from onnx_fp16.tuning.trials import OutOfRuns, Realise, Trials

AIM = 0.5
"""For the samples, since other inputs will be worse."""

_FORECAST = 0.7  # For what the pieces left in fp16 are expected to give on other inputs.
_BARELY = 0.75
_NEGLIGIBLE = 0.05
_LOCATING = 0.55  # Of the budget.

# Costs, where all weights are 1 and all matrix work is 1.
_DEAREST_MARGIN = 0.75
_CHEAP = 0.2
_NEARLY_FREE = 0.01


@dataclass(frozen=True)
class Repaired:
    findings: Findings
    """The best that was found, whether or not it passes."""
    runs: int


def repair(planner: Planner, findings: Findings, judge: Judge, realise: Realise, outcome: Outcome) -> Repaired:
    if any(in_half(planner.flow, step) for step in matrix_steps(planner.flow)):
        # The model was converted before, and this is why its ends were left in fp32.
        return Repaired(findings.keeping({step.key: LEFT for step in planner.steps}), 0)
    search = _Search(Trials(planner, findings, judge, realise, outcome), outcome.score)
    with suppress(OutOfRuns):
        if outcome.score > 1:
            search.mend()
        else:
            search.widen_margin()
    return Repaired(search.best, search.trials.runs)


class _Search:
    def __init__(self, trials: Trials, score: float) -> None:
        self.trials, self.whole = trials, Piece(trials.units, score)
        self.best, self.floor = trials.findings, 0.0

    def widen_margin(self) -> None:
        """The model passes narrowly, and may not on other inputs. Buy what margin is cheap."""
        self.trials.budget //= 4
        affordable = _CHEAP if self.whole.score > _BARELY else _NEARLY_FREE
        chosen: list[Piece] = []
        for piece in self.locate(self.trials.budget - 4):
            if piece.score > _NEGLIGIBLE and total_cost([*chosen, piece]) <= affordable:
                chosen.append(piece)
        least = self.whole.score
        for count in sorted({math.ceil(len(chosen) * quarters / 4) for quarters in (1, 2, 3, 4)} - {0}):
            findings = self.trials.keeping(chosen[:count])
            if least > AIM and (score := self.trials.score(findings, give_up_above=least)) < least:
                self.best, least = findings, score

    def mend(self) -> None:
        everything = self.trials.keeping([self.whole])
        self.floor = self.trials.score(everything)
        if self.floor < self.whole.score:
            self.best = everything
        if self.floor > 1:
            return  # What is still in fp16 is so because the user asked for it.
        self.spare_layers()
        pieces = self.locate(self.trials.budget * _LOCATING)
        scores = {0: self.whole.score, len(pieces): self.floor}

        def fewest(aim: float, least: int = 0) -> int:
            def suffices(count: int) -> bool:
                if count not in scores:
                    scores[count] = self.trials.score(self.trials.keeping(pieces[:count]), give_up_above=1)
                    if scores[count] <= aim:
                        self.best = self.trials.keeping(pieces[:count])
                return scores[count] <= aim

            return least if suffices(least) else bisect.bisect_left(range(len(pieces)), True, least, key=suffices)

        aim, forecast = max(AIM, (self.floor + 1) / 2 if self.floor > AIM / 2 else 0), _FORECAST**2
        count = fewest(aim, next(n for n in range(len(pieces) + 1) if self.risk(pieces[n:]) <= forecast))
        for plainer in (aim, 1.0):  # A margin is not worth the larger part of the model.
            if total_cost(pieces[:count]) > _DEAREST_MARGIN:
                fewer = fewest(plainer)
                if total_cost(pieces[fewer:count]) > _DEAREST_MARGIN:
                    count, aim, forecast = fewer, plainer, math.inf
        self.take_back(pieces[:count], aim, forecast - self.risk(pieces[count:]))

    def spare_layers(self) -> None:
        """If fp32 between the layers is enough, as for attention scores in every block, look only there.

        Bisecting would not find that, since every stretch of the graph has some of the error.
        """
        between = Piece(tuple(unit for unit in self.whole.units if not unit.has_layer), self.whole.score)
        if 0 < len(between.units) < len(self.whole.units):
            findings = self.trials.keeping([between])
            if (score := self.trials.score(findings, give_up_above=AIM)) <= AIM:
                self.whole, self.trials.units, self.best, self.floor = between, between.units, findings, score

    def is_worth_splitting(self, piece: Piece) -> bool:
        return len(piece.units) > 1 and piece.cost > self.trials.least_stake

    def risk(self, pieces: list[Piece]) -> float:
        return sum(piece.risk(self.floor) for piece in pieces)

    def locate(self, runs: float) -> list[Piece]:
        """Pieces that make up the whole, those with the most risk for their cost first."""
        pieces = [self.whole] if self.whole.units else []
        while self.trials.runs + 2 <= runs:
            harmful = [p for p in pieces if self.is_worth_splitting(p) and self.risk([p]) > _NEGLIGIBLE**2]
            if not harmful:
                break
            # Splitting gains most where a piece is both harmful and dear.
            piece = max(harmful, key=lambda piece: min(self.risk([piece]), 1) * piece.cost)
            pieces.remove(piece)
            pieces += map(self.trials.alone, piece.halves())
        return sorted(pieces, key=lambda piece: -self.risk([piece]) / piece.cost)

    def take_back(self, exact: list[Piece], aim: float, slack: float) -> None:
        """`slack` is the risk that may be added. Without it, a lucky run would decide."""
        trials, pending = self.trials, list(exact)
        widened: list[Piece] = []
        self.best = trials.keeping(exact)

        def holds(findings: Findings, added: Piece) -> bool:
            nonlocal slack
            if self.risk([added]) > slack or trials.score(findings, give_up_above=aim) > aim:
                return False
            self.best, slack = findings, slack - self.risk([added])
            return True

        while pending:
            piece = max(pending, key=lambda piece: piece.cost)
            pending.remove(piece)
            others = [other for other in exact if other is not piece]
            if holds(trials.keeping(others, widened), piece):
                exact = others
            elif self.is_worth_splitting(piece) and trials.budget - trials.runs > 3 * len(pending) + 6:
                halves = [trials.alone(units) for units in piece.halves()]
                exact, pending = others + halves, pending + halves
                self.best = trials.keeping(exact, widened)
            elif piece.has_weights and holds(
                trials.keeping(others, [*widened, piece]), trials.alone(piece.units, weights_only=True)
            ):
                exact = others
                widened.append(piece)
