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
from contextlib import suppress
from dataclasses import dataclass, replace

from onnx_fp16.errors import warn
from onnx_fp16.precision.mixed import LEFT
from onnx_fp16.precision.plan import Findings
from onnx_fp16.precision.work import in_half, matrix_steps
from onnx_fp16.report.data import AIM
from onnx_fp16.tuning.bench import Bench
from onnx_fp16.tuning.pieces import Piece, total_cost
from onnx_fp16.tuning.trials import OutOfRuns, Trials
from onnx_fp16.verification.verdict import Verdict

_FORECAST = 0.7  # The score that the pieces left in the half type may be expected to give on other inputs.
_BARELY = 0.75  # A pass with a higher score is worth more to improve.
_NEGLIGIBLE = 0.05
_AMPLIFYING = 4  # Pieces without a fault whose spread is this wide lie before an amplifier, if there are several.
_ENOUGH_WITNESSES = 4
_NO_WORSE = 1.15  # Rounding differently moves a score by about this factor.
_CLEAR_GAIN = 0.6  # The score once about two thirds of the squared error are gone.
_LOCATING = 0.55  # The share of the budget that locating may take.

# Costs, where all weights are 1 and all matrix work is 1.
_DEAREST_MARGIN = 0.75
_CHEAP = 0.2
_NEARLY_FREE = 0.01


@dataclass(frozen=True)
class Repaired:
    findings: Findings
    """The best that was found, whether or not it passes."""
    runs: int


def repair(bench: Bench, findings: Findings, verdict: Verdict) -> Repaired:
    """`verdict` is that of the plan made from `findings`. Nothing changes unless it fails, or passes only narrowly."""
    planner = bench.planner
    flow, half, outcome = planner.flow, planner.facts.half, verdict.outcome
    if not verdict.needs_repair:
        return Repaired(findings, 0)
    if any(in_half(flow, step, half) for step in matrix_steps(flow, half)):
        # The model was converted before, and this is why its ends were left in fp32.
        return Repaired(findings.keeping({step.key: LEFT for step in planner.steps}), 0)
    search = Search(Trials(bench, findings, outcome), outcome.score)
    with suppress(OutOfRuns):
        if outcome.score > 1:
            search.bring_within_tolerance()
        else:
            search.widen_margin()
        search.round_the_last_weights()
    if search.has_amplifier:
        warn(
            f"The model amplifies a rounding error at least {_AMPLIFYING} times more on one sample than "
            "on another. Some other input may be amplified beyond the tolerance, so verify it on many more samples."
        )
    return Repaired(search.best, search.trials.runs)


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

    def widen_margin(self) -> None:
        """The model passes narrowly, and may not on other inputs. Buy what margin is cheap."""
        self.trials.budget //= 4
        affordable = _CHEAP if self.whole.score > _BARELY else _NEARLY_FREE
        if affordable == _NEARLY_FREE and not self.is_mostly_in_units_up_to(affordable):
            return
        chosen: list[Piece] = []
        for piece in self.locate(runs=self.trials.budget - 4, affordable=affordable):
            if piece.score > _NEGLIGIBLE and total_cost([*chosen, piece]) <= affordable:
                chosen.append(piece)
        # The last four runs try a quarter of those pieces, then half, and so on.
        counts = {math.ceil(len(chosen) * quarters / 4) for quarters in (1, 2, 3, 4)}
        lowest = self.whole.score
        for count in sorted(counts - {0}):
            if lowest <= AIM:
                break
            findings = self.trials.keeping(chosen[:count])
            score = self.trials.score(findings, give_up_above=lowest)
            if score * _NO_WORSE < lowest:
                self.best, lowest = findings, score

    def is_mostly_in_units_up_to(self, cost: float) -> bool:
        """Try all such units in fp32 at once. If even that gains little, no choice among them can gain more."""
        cheap = Piece(tuple(unit for unit in self.whole.units if unit.cost <= cost), self.whole.score)
        enough = _CLEAR_GAIN * self.whole.score
        return bool(cheap.units) and self.trials.score(self.trials.keeping([cheap]), give_up_above=enough) <= enough

    def buy_down(self, affordable: float) -> None:
        """Bring probes within the tolerance, or much nearer to it, if that costs no more than is affordable."""
        trials = self.trials
        self.floor = trials.score(trials.keeping([self.whole]))
        if self.floor > self.whole.score / 2:
            return
        ranked = [piece for piece in self.locate(runs=trials.budget - 5) if piece.score > AIM]
        chosen: list[Piece] = []
        for piece in ranked:
            if total_cost([*chosen, piece]) <= affordable:
                chosen.append(piece)
        # What is left in the half type would spoil the result anyway.
        if self.risk([piece for piece in ranked if piece not in chosen]) > self.risk([self.whole]) / 4:
            return
        lowest = self.whole.score
        for count in sorted({math.ceil(len(chosen) * quarters / 4) for quarters in (1, 2, 3, 4)} - {0}):
            findings = trials.keeping(chosen[:count])
            score = trials.score(findings)
            if score <= max(1, lowest / 2) and score < lowest:
                self.best, lowest = findings, score
            if lowest <= _BARELY:
                break

    def bring_within_tolerance(self) -> None:
        all_in_fp32 = self.trials.keeping([self.whole])
        self.floor = self.trials.floor(all_in_fp32)
        if self.floor < self.whole.score:
            self.best = all_in_fp32
        if self.floor > 1:
            return  # What is still in the half type is so because the user asked for it.
        self.leave_layers_out_if_possible()
        self.keep_the_worst()

    def keep_the_worst(self) -> None:
        """The three steps. The floor must be known, and within the tolerance."""
        pieces = self.locate(runs=self.trials.budget * _LOCATING, bearable=_FORECAST**2)
        noisy = [piece for piece in pieces if _NEGLIGIBLE < piece.score <= 1]
        self.has_amplifier = sum(piece.spread >= _AMPLIFYING for piece in noisy) >= _ENOUGH_WITNESSES
        count, goal = self.choose(pieces)
        goal = _Goal(goal.score, goal.risk - self.risk(pieces[count:]))
        self.best = self.trials.keeping(pieces[:count])
        if not self.undo_by_forecast(pieces[:count], goal):
            self.undo_one_by_one(pieces[:count], goal)

    def leave_layers_out_if_possible(self) -> None:
        """If fp32 between the layers is enough, as for attention scores in every block, search only there.

        Bisecting would not find that, since every stretch of the graph has some of the error.
        """
        between = Piece(tuple(unit for unit in self.whole.units if not unit.has_layer), self.whole.score)
        if not 0 < len(between.units) < len(self.whole.units):
            return
        findings = self.trials.keeping([between])
        score = self.trials.score(findings, give_up_above=AIM)
        if score <= AIM:
            self.whole, self.trials.units = between, between.units
            self.best, self.floor = findings, score

    def locate(self, runs: float, bearable: float = 0.0, affordable: float = math.inf) -> list[Piece]:
        """Pieces that make up the whole, those with the most risk for their cost first.

        The last of them, as many as have a `bearable` risk together, will stay in the half type and are not split.
        If only a little is `affordable`, the search goes down into the worst piece until it finds what is.
        """
        pieces = [self.whole] if self.whole.units else []
        while self.trials.runs + 2 <= runs:
            suspects = pieces[: max(self.count_to_keep(pieces, bearable), 1)]
            harmful = [piece for piece in suspects if self.can_split(piece) and self.risk([piece]) > _NEGLIGIBLE**2]
            if affordable < math.inf:  # The less there is to spend, the more of the error must sit in one place.
                least = self.whole.score / (2 if affordable <= _NEARLY_FREE else 4)
                harmful = [piece for piece in harmful if piece.score > least]
            if not harmful:
                break
            if affordable <= _NEARLY_FREE:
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
        for lesser_aim in (aim, max(aim, _BARELY), 1.0):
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

    def round_the_last_weights(self) -> None:
        """Users assert that no fp32 weight is left. If the search kept only a few, try whether it needs them."""
        trials, kept = self.trials, self.best.kept
        exact = [unit for unit in trials.units if unit.keys[0] in kept and kept[unit.keys[0]].exact]
        if self.best is trials.findings or not 0 < sum(unit.weights for unit in exact) <= _NEARLY_FREE:
            return
        keys = (key for unit in exact if unit.weights for key in unit.keys)
        rounded = self.best.keeping({key: replace(kept[key], exact=False) for key in keys})
        score = trials.score(rounded, give_up_above=1)
        if score <= AIM or score <= min(1, _NO_WORSE * trials.score(self.best)):
            self.best = rounded

    def split(self, piece: Piece) -> list[Piece]:
        """Its two halves, measured. The later comes first, since it is the quicker to run."""
        earlier, later = piece.halves()
        measured = self.trials.measure_alone(later, piece)
        is_harmless = measured.risk(self.floor) <= _NEGLIGIBLE**2 and measured.score < piece.score / 8
        if is_harmless and piece.gauge:  # Then the other half has all of the error.
            return [replace(piece, units=earlier), measured]
        return [self.trials.measure_alone(earlier, piece), measured]

    def can_split(self, piece: Piece) -> bool:
        """A piece that passes alone has no culprit to find, so only its cost can make it worth more runs."""
        least_cost = self.least_cost_to_split if piece.score > AIM else max(self.least_cost_to_split, _NEARLY_FREE)
        return len(piece.units) > 1 and piece.cost > least_cost

    def risk(self, pieces: list[Piece]) -> float:
        return sum(piece.risk(self.floor) for piece in pieces)
