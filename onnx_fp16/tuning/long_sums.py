"""The first search where the target adds products up in the half type: how long a sum may be.

There every product has some of the error, and the longest have most, so bisecting the graph would find nothing.
The products that this search moves to fp32 still store their weights in the half type.
"""

from __future__ import annotations

import bisect
from contextlib import suppress

from onnx_fp16.precision.plan import Findings
from onnx_fp16.precision.rules.sums import sums_longer_than
from onnx_fp16.tuning.bench import Bench
from onnx_fp16.tuning.repair import Repaired
from onnx_fp16.tuning.trials import OutOfRuns, Trials
from onnx_fp16.verification.verdict import AIM, Verdict

_WORTHWHILE = 1.5  # Unless fp32 in all sums divides the error by this, the sums are not its cause.
_NEAR_THE_FLOOR = 1.15


def widen_long_sums(bench: Bench, findings: Findings, verdict: Verdict) -> Repaired:
    facts = bench.planner.facts
    if facts.target.terms_per_rounding is None or not verdict.needs_repair:
        return Repaired(findings, 0)
    lengths = {terms for terms in facts.terms.values() if terms is not None}
    limits = sorted({0, *lengths}, reverse=True)  # Each moves more products to fp32 than the one before.
    trials, best = Trials(bench, findings, verdict.outcome), findings

    def with_limit(limit: int) -> Findings:
        return findings.keeping({step.key: keep for step, keep in sums_longer_than(facts, limit, or_unknown=True)})

    def is_enough(limit: int) -> bool:
        nonlocal best
        if trials.score(with_limit(limit), give_up_above=aim) > aim:
            return False
        best = with_limit(limit)
        return True

    with suppress(OutOfRuns):
        floor = trials.score(with_limit(0), join=False)  # Joining would also mend faults that lie between the sums.
        if floor * _WORTHWHILE <= verdict.outcome.score:
            aim, best = max(AIM, floor * _NEAR_THE_FLOOR), with_limit(0)
            bisect.bisect_left(limits[:-1], True, key=is_enough)
    return Repaired(best, trials.runs)
