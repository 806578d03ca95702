"""Finds a cheap set of nodes whose return to fp32 brings a model's error down to a goal.

The idea is that rounding errors from different parts of a graph are nearly independent, so they add up in
squares. The error of a part can therefore be measured alone, with all the rest in fp32, and the parts can be
ranked by how much error they cause for what it costs to keep them in fp32.

1. Locate. Bisect the graph into partitions, and measure each alone. A large one is measured on the worst
   sample and on the best, and a small one on just one sample.
2. Choose. Rank the parts, and find how many of the first must be in fp32 for every sample to pass.
3. Undo. Return each chosen part to the half type; if that fails, try its halves; and if that fails, round
   only its weights. All of that is first decided from the parts' figures alone, and tried in one run.

If the goal limits the cost, the last two steps give way to trying the best partitions that are within that limit.

For example, suppose that the first half of a graph alone scores 3 and the second 0.2. Only the first is split
further. If its quarters score 2.9 and 0.3, the quarter with 2.9 is split again, and so on down to a few nodes.

All figures are the judge's scores, on which 1 is the tolerance. The invariant is that `Bisection.best` always holds
the best findings so far, so the search can stop wherever the budget of runs ends.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from onnx_fp16.precision.plan import Findings
from onnx_fp16.report.data import AIM
from onnx_fp16.tuning.partitions import Partition, total_cost
from onnx_fp16.tuning.trials import Trials

_PREDICTED = 0.7  # The score that the parts left in the half type may be expected to give on other inputs.
BARELY = 0.75  # A pass with a higher score is worth more to improve.
NEGLIGIBLE = 0.05
NO_WORSE = 1.15  # Rounding differently moves a score by about this factor.
_LOCATING = 0.55  # The share of the runs that locating may take.
_CLEAR_GAIN = 0.6  # What is left of a score once about two thirds of the squared error are gone.
_LAST_TRIES = 4  # Within a cost, a quarter of the partitions is tried, then a half, and so on.

# Costs, where all weights are 1 and all matrix work is 1.
_COSTLIEST_MARGIN = 0.75
FOR_A_BARE_PASS = 0.2
NEARLY_FREE = 0.01


@dataclass(frozen=True)
class _Limits:
    score: float
    """What every sample must stay within."""
    variance: float
    """What the variances of all parts in the half type may add up to. Without this, a lucky run would decide."""


def is_clear_gain(before: float, after: float) -> bool:
    """An error beyond the tolerance must come within it or be halved. Any other must fall by more than chance."""
    return after < before and after <= max(1, before / 2) if before > 1 else after * NO_WORSE < before


class Bisection:
    def __init__(self, trials: Trials) -> None:
        self.trials = trials
        self.whole = Partition(trials.groups, trials.start_score)
        """The part of the graph that is searched."""
        self.places = {group: at for at, group in enumerate(trials.groups)}
        self.best = trials.findings
        self.floor = 0.0
        """The score with all of `whole` in fp32."""
        weights = sum(stored.size for stored in trials.planner.flow.stored.values())
        self.least_cost_to_split = min(weights / 1e10, 0.05)
        """A cheaper part is not worth more runs. This grows with the model, since so does the time of a run."""

    def at_any_cost(self) -> None:
        all_in_fp32 = self.trials.keeping([self.whole])
        self.floor = self.trials.floor(all_in_fp32)
        if self.floor < self.whole.score:
            self.best = all_in_fp32
        if self.floor <= 1:  # Otherwise what is still in the half type is so because the user asked for it.
            self.leave_layers_out_if_possible()
            self.keep_the_worst()

    def within_cost(self) -> None:
        trials, goal, lowest = self.trials, self.trials.goal, self.whole.score
        # Try all that is affordable at once. If even that gains little, no choice among it can gain more.
        cheap = Partition(tuple(group for group in self.whole.groups if group.cost <= goal.cost), lowest)
        enough = _CLEAR_GAIN * lowest
        if not cheap.groups or trials.score(trials.keeping([cheap]), give_up_above=enough) > enough:
            return
        chosen: list[Partition] = []
        for part in self.locate(runs=goal.runs - _LAST_TRIES, affordable=goal.cost):
            if (
                part.score > NEGLIGIBLE
                and total_cost([*chosen, part]) <= goal.cost
                and trials.leaves_enough_work([*chosen, part])
            ):
                chosen.append(part)
        for count in sorted({math.ceil(len(chosen) * (at + 1) / _LAST_TRIES) for at in range(_LAST_TRIES)} - {0}):
            findings = trials.keeping(chosen[:count])
            score = trials.score(findings, give_up_above=lowest)
            if is_clear_gain(lowest, score):
                self.best, lowest = findings, score
            if lowest <= goal.score:
                break

    def leave_layers_out_if_possible(self) -> None:
        """If fp32 between the layers is enough, as for attention scores in every block, search only there.

        Bisecting would not find that, since every partition of the graph has some of the error.
        """
        whole, trials = self.whole, self.trials
        between = Partition(tuple(group for group in whole.groups if not group.has_layer), whole.score)
        if not 0 < len(between.groups) < len(whole.groups):
            return
        findings = trials.keeping([between])
        score = trials.score(findings, give_up_above=trials.goal.score)
        if score <= trials.goal.score:
            self.whole, trials.groups = between, between.groups
            self.best, self.floor = findings, score

    def round_the_last_weights(self) -> None:
        """Users assert that no fp32 weight is left. If the search kept only a few, try whether it needs them."""
        trials, kept = self.trials, self.best.kept
        exact = [group for group in trials.groups if group.keys[0] in kept and kept[group.keys[0]].exact]
        if self.best is trials.findings or not 0 < sum(group.weights for group in exact) <= NEARLY_FREE:
            return
        keys = (key for group in exact if group.weights for key in group.keys)
        rounded = self.best.keeping({key: replace(kept[key], exact=False) for key in keys})
        score = trials.score(rounded, give_up_above=1)
        if score <= trials.goal.score or score <= min(1, NO_WORSE * trials.score(self.best)):
            self.best = rounded

    def undo_idle_splits(self) -> None:
        """A product may have come to fp32 for its range, or with its neighbours. Then TF32 may well do for it."""
        trials = self.trials
        planned, earlier = (trials.planner.plan(each).split_products for each in (self.best, trials.findings))
        untried = [[key for group in trials.groups for key in group.keys if key in planned and key not in earlier]]
        if not untried[0] or trials.amplifies:  # A few rows cannot show that an amplified product needs no digits.
            return
        limit = max(trials.goal.score, min(1, NO_WORSE * trials.score(self.best)))
        while untried:
            keys = untried.pop(0)
            findings = self.best.keeping({key: replace(self.best.kept[key], all_digits=False) for key in keys})
            if trials.score(findings, give_up_above=limit) <= limit:
                self.best = findings
            elif len(keys) > 1:
                untried += [keys[: len(keys) // 2], keys[len(keys) // 2 :]]

    def keep_the_worst(self) -> None:
        """The three steps. The floor must be known, and within the tolerance."""
        parts = self.locate(runs=self.trials.goal.runs * _LOCATING, bearable=_PREDICTED**2)
        count, limits = self.choose(parts)
        limits = _Limits(limits.score, limits.variance - self.variance(parts[count:]))
        self.best = self.trials.keeping(parts[:count])
        if not self.undo_by_prediction(parts[:count], limits):
            self.undo_one_by_one(parts[:count], limits)

    def locate(self, runs: float, bearable: float = 0.0, affordable: float = math.inf) -> list[Partition]:
        """Partitions that make up the whole, those with the most variance for their cost first.

        The last of them, as many as have a `bearable` variance together, will stay in the half type and are not split.
        If only a little is `affordable`, the search goes down into the worst part until it finds what is.
        """
        parts = [self.whole] if self.whole.groups else []
        while self.trials.runs + 2 <= runs:
            suspects = parts[: max(self.count_to_keep(parts, bearable), 1)]
            harmful = [part for part in suspects if self.can_split(part) and self.variance([part]) > NEGLIGIBLE**2]
            if affordable < math.inf:  # The less there is to spend, the more of the error must sit in one place.
                least = self.whole.score / (2 if affordable <= NEARLY_FREE else 4)
                harmful = [part for part in harmful if part.score > least]
            if not harmful:
                break
            if affordable <= NEARLY_FREE:
                part = max(harmful, key=lambda part: part.score * (part.cost > affordable / 4))
            else:  # Splitting gains most where a part is both harmful and costly.
                part = max(harmful, key=lambda part: min(self.variance([part]), 1) * part.cost)
            parts.remove(part)
            parts = sorted([*parts, *self.split(part)], key=lambda part: -self.variance([part]) / part.cost)
        return parts

    def count_to_keep(self, parts: list[Partition], bearable: float) -> int:
        return next(count for count in range(len(parts) + 1) if self.variance(parts[count:]) <= bearable)

    def choose(self, parts: list[Partition]) -> tuple[int, _Limits]:
        """How many of the first parts go to fp32, and the limits that they keep."""
        scores = {0: self.whole.score, len(parts): self.floor}

        def fewest_that_reach(aim: float, at_least: int = 0) -> int:
            def is_enough(count: int) -> bool:
                if count not in scores:
                    findings = self.trials.keeping(parts[:count])
                    scores[count] = self.trials.score(findings, give_up_above=1)
                    if scores[count] <= aim:
                        self.best = findings
                return scores[count] <= aim

            if is_enough(at_least):
                return at_least
            return bisect.bisect_left(range(len(parts)), True, at_least, key=is_enough)

        # If even fp32 uses much of the tolerance, aim halfway between that and failing.
        wanted = self.trials.goal.score
        aim = (self.floor + 1) / 2 if self.floor > wanted / 2 else wanted
        limits = _Limits(aim, _PREDICTED**2)
        predicted = self.count_to_keep(parts, limits.variance)
        count = fewest_that_reach(aim, at_least=predicted)

        # What a narrow pass may not spend on its margin, a repair may not spend on more room than other rows need.
        safe = min(BARELY, 1 / self.trials.headroom)
        if aim < safe and total_cost(parts[predicted:count]) > FOR_A_BARE_PASS:
            fewer = fewest_that_reach(safe, at_least=predicted)
            if total_cost(parts[fewer:count]) > FOR_A_BARE_PASS:
                count, aim, limits = fewer, safe, _Limits(safe, limits.variance)
        if self.trials.amplifies:
            # Other rows will need all of that margin, but not a costly part without which the aim is missed by chance.
            without_last = scores.get(count - 1, math.inf)
            is_by_chance = count > predicted and without_last <= min(BARELY, NO_WORSE * aim)
            if is_by_chance and parts[count - 1].cost > FOR_A_BARE_PASS:
                return count - 1, _Limits(max(aim, without_last), limits.variance)
            return count, limits
        # A margin is not worth the larger part of the model, nor the share that the user demands.
        # Give up the prediction first, and then the aim in steps.
        for lesser_aim in (aim, max(aim, BARELY), 1.0):
            takes_too_much = not self.trials.leaves_enough_work(parts[:count])
            if takes_too_much or total_cost(parts[:count]) > _COSTLIEST_MARGIN:
                fewer = fewest_that_reach(lesser_aim)
                if takes_too_much or total_cost(parts[fewer:count]) > _COSTLIEST_MARGIN:
                    count, limits = fewer, _Limits(lesser_aim, math.inf)
        return count, limits

    def undo_by_prediction(self, chosen: list[Partition], limits: _Limits) -> bool:
        """Take back all that the prediction has room for, and try only the result. Returns whether that is good."""
        if limits.variance == math.inf or self.variance(chosen) <= limits.variance:
            return False  # The prediction has been given up, or did not foresee that these partitions are needed.
        findings = self.best
        for fewer in self.undoing(chosen, limits, is_good=lambda _: True):
            findings = fewer
        if findings is not self.best and self.trials.score(findings, give_up_above=limits.score) > limits.score:
            return False
        self.best = findings
        return True

    def undo_one_by_one(self, chosen: list[Partition], limits: _Limits) -> None:
        def is_good(findings: Findings) -> bool:
            return self.trials.score(findings, give_up_above=limits.score) <= limits.score

        for findings in self.undoing(chosen, limits, is_good):
            self.best = findings

    def undoing(
        self, exact: list[Partition], limits: _Limits, is_good: Callable[[Findings], bool]
    ) -> Iterator[Findings]:
        """Try to take each of the chosen parts back, the costliest first. Yields the findings whenever they change."""
        trials = self.trials
        with_rounded_weights: list[Partition] = []
        untried, spare_variance = list(exact), limits.variance
        while untried and trials.runs_left > 1:
            part = max(untried, key=lambda part: part.cost)
            untried.remove(part)
            others = [other for other in exact if other is not part]
            if self.variance([part]) <= spare_variance and is_good(trials.keeping(others, with_rounded_weights)):
                exact, spare_variance = others, spare_variance - self.variance([part])
            elif self.can_split(part) and trials.runs_left > 3 * (len(untried) + 2):  # Each part may take 3 runs.
                halves = self.split(part)
                exact = others + halves
                untried += halves
            elif part.has_weights:
                variance = self.variance([trials.measure_alone(part.groups, part, weights_only=True)])
                if variance > spare_variance or not is_good(trials.keeping(others, [*with_rounded_weights, part])):
                    continue
                exact, spare_variance = others, spare_variance - variance
                with_rounded_weights.append(part)
            else:
                continue
            yield trials.keeping(exact, with_rounded_weights)

    def split(self, part: Partition) -> list[Partition]:
        """Its two halves, measured. The later comes first, since it is the quicker to run."""
        earlier, later = part.halves()
        measured = self.trials.measure_alone(later, part)
        is_harmless = measured.variance(self.floor) <= NEGLIGIBLE**2 and measured.score < part.score / 8
        if is_harmless and part.proxy:  # Then the other half has all of the error.
            return [replace(part, groups=earlier), measured]
        return [self.trials.measure_alone(earlier, part), measured]

    def can_split(self, part: Partition) -> bool:
        """A part that passes alone has no culprit to find, so only its cost can make it worth more runs."""
        least_cost = self.least_cost_to_split if part.score > AIM else max(self.least_cost_to_split, NEARLY_FREE)
        return len(part.groups) > 1 and part.cost > least_cost

    def variance(self, parts: list[Partition]) -> float:
        return sum(replace(part, spread=self.spread(part)).variance(self.floor) for part in parts)

    def spread(self, part: Partition) -> float:
        """An error that arises before an amplified one passes the same amplifier, even if one sample hides that."""
        if not self.trials.amplifies:
            return part.spread
        end = self.places[part.groups[-1]]
        later = (other for other in self.trials.measured if self.places[other.groups[0]] > end)
        return max([part.spread, *(other.spread for other in later if other.score > NEGLIGIBLE)])
