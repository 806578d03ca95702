"""The first search where the target adds products up in the half type: which sums must be made in fp32.

The products that this search moves to fp32 still store their weights in the half type. Every product has some of the
error, and the longest have most. So where fp32 arithmetic costs little, as in a browser, the search only finds how long
a sum may be. If even the shortest are too long, everything is computed in fp32. Where fp32 would leave the tensor cores
idle, repair's own search picks among the products.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from onnx_fp16.precision.plan import Findings, Keep
from onnx_fp16.precision.rules.sums import sums_longer_than
from onnx_fp16.report.data import AIM
from onnx_fp16.tuning.bench import Bench
from onnx_fp16.tuning.pieces import Piece
from onnx_fp16.tuning.repair import Repaired
from onnx_fp16.tuning.search import Search
from onnx_fp16.tuning.trials import OutOfRuns, Trials
from onnx_fp16.verification.outcome import Outcome
from onnx_fp16.verification.verdict import Verdict

_WORTHWHILE = 1.5  # Unless fp32 in all sums divides the error by this, the sums are not its cause.


def widen_long_sums(bench: Bench, findings: Findings, verdict: Verdict) -> Repaired:
    facts = bench.planner.facts
    if facts.target.terms_per_rounding is None or not verdict.needs_repair:
        return Repaired(findings, 0)
    if not facts.target.has_tensor_cores and bench.judge.backend.method != "simulated":
        return Repaired(_only_weights_in_half(bench, findings), 0)  # Its runs are too slow for a search.
    trials = _SumTrials(bench, findings, verdict.outcome)
    search = Search(trials, verdict.outcome.score)
    with suppress(OutOfRuns):
        # Joining regions would also mend faults that lie between the sums.
        search.floor = trials.score(_with_limit(trials, 0), join=False)
        if search.floor * _WORTHWHILE > verdict.outcome.score:
            return Repaired(findings, trials.runs)
        if not facts.target.has_tensor_cores and search.floor > AIM:
            search.best = _only_weights_in_half(bench, findings)
        elif not facts.target.has_tensor_cores:
            _limit_the_length(search)
        elif search.floor <= 1 < verdict.outcome.score:  # Otherwise repair weighs the sums against all else.
            search.best = _with_limit(trials, 0)
            search.keep_the_worst()
    return Repaired(search.best, trials.runs)


def _only_weights_in_half(bench: Bench, findings: Findings) -> Findings:
    """Where the size of the file is what counts, fp32 arithmetic is cheaper than any weight in fp32."""
    target = bench.planner.facts.target
    keep = Keep("long sum", f"on {target.label}, {target.half.label} arithmetic is too inexact for this model")
    return findings.keeping({step.key: keep for step in bench.planner.steps if step.key not in findings.kept})


def _limit_the_length(search: Search) -> None:
    trials = search.trials
    lengths = {terms for terms in trials.planner.facts.terms.values() if terms}
    search.best = _with_limit(trials, 0)

    def is_enough(limit: int) -> bool:
        if trials.score(_with_limit(trials, limit), give_up_above=AIM) > AIM:
            return False
        search.best = _with_limit(trials, limit)
        return True

    bisect.bisect_left(sorted(lengths, reverse=True), True, key=is_enough)  # Each moves more to fp32 than the last.


def _with_limit(trials: Trials, limit: int) -> Findings:
    longer = sums_longer_than(trials.planner.facts, limit, or_unknown=True)
    return trials.findings.keeping({step.key: keep for step, keep in longer})


class _SumTrials(Trials):
    """Only products change their precision, and no weight does."""

    def __init__(self, bench: Bench, findings: Findings, first: Outcome) -> None:
        super().__init__(bench, findings, first)
        self.budget //= 2
        self._keeps = {step.key: keep for step, keep in sums_longer_than(self.planner.facts, 0, or_unknown=True)}
        products = (unit for unit in self.units if not self._keeps.keys().isdisjoint(unit.keys))
        self.units = tuple(replace(unit, weights=0.0, cost=unit.cost - unit.weights) for unit in products)

    def keeping(self, exact: Iterable[Piece], with_rounded_weights: Iterable[Piece] = ()) -> Findings:
        keys = (key for piece in exact for key in piece.keys)
        return self.findings.keeping({key: self._keeps[key] for key in keys if key in self._keeps})
