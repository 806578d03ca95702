"""Finds a cheap set of nodes whose return to fp32 brings a model within its tolerance.

The idea is that rounding errors from different parts of a graph are nearly independent, so they add up in
squares. The error of a part can therefore be measured alone, with all the rest in fp32, and the parts can be
ranked by how much error they cause for what it costs to keep them in fp32.

1. Locate. Bisect the graph into pieces, and measure each piece alone. A large piece is measured on the worst
   sample and on the best, and a small one on just one sample.
2. Choose. Rank the pieces, and find how many of the first must be in fp32 for every sample to pass.
3. Undo. Return each chosen piece to the half type; if that fails, try its halves; and if that fails, round
   only its weights. All of that is first decided from the pieces' figures alone, and tried in one run.

For example, suppose that the first half of a graph alone scores 3 and the second 0.2. Only the first is split
further. If its quarters score 2.9 and 0.3, the quarter with 2.9 is split again, and so on down to a few nodes.

All figures are the judge's scores, on which 1 is the tolerance. The invariant is that `Search.best` always holds
the best findings so far, so the search can stop wherever the budget of runs ends.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from onnx_fp16.precision.plan import Findings
from onnx_fp16.report.data import AIM
from onnx_fp16.tuning.pieces import Piece, total_cost
from onnx_fp16.tuning.trials import Trials

_FORECAST = 0.7  # The score that the pieces left in the half type may be expected to give on other inputs.
BARELY = 0.75  # A pass with a higher score is worth more to improve.
NEGLIGIBLE = 0.05
AMPLIFYING = 4  # Pieces without a fault whose spread is this wide lie before an amplifier, if there are several.
_ENOUGH_WITNESSES = 4
NO_WORSE = 1.15  # Rounding differently moves a score by about this factor.
_LOCATING = 0.55  # The share of the budget that locating may take.

# Costs, where all weights are 1 and all matrix work is 1.
_DEAREST_MARGIN = 0.75
NEARLY_FREE = 0.01


@dataclass(frozen=True)
class _Goal:
    score: float
    """What every sample must stay within."""
    risk: float
    """What the risks of all pieces in the half type may add up to. Without this, a lucky run would decide."""


class Search:
    def __init__(self, trials: Trials, score: float) -> None:
        self.trials = trials
        self.whole = Piece(trials.units, score)
        """The part of the graph that is searched."""
        self.best = trials.findings
        self.floor = 0.0
        """The score with all of `whole` in fp32."""
        self.has_amplifier = False
        weights = sum(stored.size for stored in trials.planner.flow.stored.values())
        self.least_cost_to_split = min(weights / 1e10, 0.05)
        """A cheaper piece is not worth more runs. This grows with the model, since so does the time of a run."""

    def keep_the_worst(self) -> None:
        """The three steps. The floor must be known, and within the tolerance."""
        pieces = self.locate(runs=self.trials.budget * _LOCATING, bearable=_FORECAST**2)
        noisy = [piece for piece in pieces if NEGLIGIBLE < piece.score <= 1]
        self.has_amplifier = sum(piece.spread >= AMPLIFYING for piece in noisy) >= _ENOUGH_WITNESSES
        count, goal = self.choose(pieces)
        goal = _Goal(goal.score, goal.risk - self.risk(pieces[count:]))
        self.best = self.trials.keeping(pieces[:count])
        if not self.undo_by_forecast(pieces[:count], goal):
            self.undo_one_by_one(pieces[:count], goal)

    def locate(self, runs: float, bearable: float = 0.0, affordable: float = math.inf) -> list[Piece]:
        """Pieces that make up the whole, those with the most risk for their cost first.

        The last of them, as many as have a `bearable` risk together, will stay in the half type and are not split.
        If only a little is `affordable`, the search goes down into the worst piece until it finds what is.
        """
        pieces = [self.whole] if self.whole.units else []
        while self.trials.runs + 2 <= runs:
            suspects = pieces[: max(self.count_to_keep(pieces, bearable), 1)]
            harmful = [piece for piece in suspects if self.can_split(piece) and self.risk([piece]) > NEGLIGIBLE**2]
            if affordable < math.inf:  # The less there is to spend, the more of the error must sit in one place.
                least = self.whole.score / (2 if affordable <= NEARLY_FREE else 4)
                harmful = [piece for piece in harmful if piece.score > least]
            if not harmful:
                break
            if affordable <= NEARLY_FREE:
                piece = max(harmful, key=lambda piece: piece.score * (piece.cost > affordable / 4))
            else:  # Splitting gains most where a piece is both harmful and dear.
                piece = max(harmful, key=lambda piece: min(self.risk([piece]), 1) * piece.cost)
            pieces.remove(piece)
            pieces = sorted([*pieces, *self.split(piece)], key=lambda piece: -self.risk([piece]) / piece.cost)
        return pieces

    def count_to_keep(self, pieces: list[Piece], bearable: float) -> int:
        return next(count for count in range(len(pieces) + 1) if self.risk(pieces[count:]) <= bearable)

    def choose(self, pieces: list[Piece]) -> tuple[int, _Goal]:
        """How many of the first pieces go to fp32, and the goal that they reach."""
        scores = {0: self.whole.score, len(pieces): self.floor}

        def fewest_that_reach(aim: float, at_least: int = 0) -> int:
            def is_enough(count: int) -> bool:
                if count not in scores:
                    findings = self.trials.keeping(pieces[:count])
                    scores[count] = self.trials.score(findings, give_up_above=1)
                    if scores[count] <= aim:
                        self.best = findings
                return scores[count] <= aim

            if is_enough(at_least):
                return at_least
            return bisect.bisect_left(range(len(pieces)), True, at_least, key=is_enough)

        # If even fp32 uses much of the tolerance, aim halfway between that and failing.
        aim = (self.floor + 1) / 2 if self.floor > AIM / 2 else AIM
        goal = _Goal(aim, _FORECAST**2)
        count = fewest_that_reach(aim, at_least=self.count_to_keep(pieces, goal.risk))

        # A margin is not worth the larger part of the model. Give up the forecast first, and then the aim in steps.
        for lesser_aim in (aim, max(aim, BARELY), 1.0):
            if total_cost(pieces[:count]) > _DEAREST_MARGIN:
                fewer = fewest_that_reach(lesser_aim)
                if total_cost(pieces[fewer:count]) > _DEAREST_MARGIN:
                    count, goal = fewer, _Goal(lesser_aim, math.inf)
        return count, goal

    def undo_by_forecast(self, chosen: list[Piece], goal: _Goal) -> bool:
        """Take back all that the forecast has room for, and try only the result. Returns whether that is good."""
        if goal.risk == math.inf or self.risk(chosen) <= goal.risk:
            return False  # The forecast has been given up, or did not foresee that these pieces are needed.
        *_, findings = self.best, *self.undoing(chosen, goal, is_good=lambda _: True)
        if findings is not self.best and self.trials.score(findings, give_up_above=goal.score) > goal.score:
            return False
        self.best = findings
        return True

    def undo_one_by_one(self, chosen: list[Piece], goal: _Goal) -> None:
        def is_good(findings: Findings) -> bool:
            return self.trials.score(findings, give_up_above=goal.score) <= goal.score

        for findings in self.undoing(chosen, goal, is_good):
            self.best = findings

    def undoing(self, exact: list[Piece], goal: _Goal, is_good: Callable[[Findings], bool]) -> Iterator[Findings]:
        """Try to take each of the chosen pieces back, the dearest first. Yields the findings whenever they change."""
        trials = self.trials
        with_rounded_weights: list[Piece] = []
        untried, spare_risk = list(exact), goal.risk
        while untried and trials.runs_left > 1:
            piece = max(untried, key=lambda piece: piece.cost)
            untried.remove(piece)
            others = [other for other in exact if other is not piece]
            if self.risk([piece]) <= spare_risk and is_good(trials.keeping(others, with_rounded_weights)):
                exact, spare_risk = others, spare_risk - self.risk([piece])
            elif self.can_split(piece) and trials.runs_left > 3 * (len(untried) + 2):  # Each piece may take 3 runs.
                halves = self.split(piece)
                exact = others + halves
                untried += halves
            elif piece.has_weights:
                risk = self.risk([trials.measure_alone(piece.units, piece, weights_only=True)])
                if risk > spare_risk or not is_good(trials.keeping(others, [*with_rounded_weights, piece])):
                    continue
                exact, spare_risk = others, spare_risk - risk
                with_rounded_weights.append(piece)
            else:
                continue
            yield trials.keeping(exact, with_rounded_weights)

    def split(self, piece: Piece) -> list[Piece]:
        """Its two halves, measured. The later comes first, since it is the quicker to run."""
        earlier, later = piece.halves()
        measured = self.trials.measure_alone(later, piece)
        is_harmless = measured.risk(self.floor) <= NEGLIGIBLE**2 and measured.score < piece.score / 8
        if is_harmless and piece.gauge:  # Then the other half has all of the error.
            return [replace(piece, units=earlier), measured]
        return [self.trials.measure_alone(earlier, piece), measured]

    def can_split(self, piece: Piece) -> bool:
        """A piece that passes alone has no culprit to find, so only its cost can make it worth more runs."""
        least_cost = self.least_cost_to_split if piece.score > AIM else max(self.least_cost_to_split, NEARLY_FREE)
        return len(piece.units) > 1 and piece.cost > least_cost

    def risk(self, pieces: list[Piece]) -> float:
        return sum(piece.risk(self.floor) for piece in pieces)
