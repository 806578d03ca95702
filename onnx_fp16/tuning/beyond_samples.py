"""Mends what rollouts and probes find, where that is cheap. What stays wrong becomes a warning."""

from __future__ import annotations

import math
from contextlib import suppress

from onnx_fp16.graph.flow import Step
from onnx_fp16.graph.operators import MATRIX
from onnx_fp16.precision.plan import Findings, Keep
from onnx_fp16.samples.scenario import Stream
from onnx_fp16.tuning.bench import Bench
from onnx_fp16.tuning.margin import buy_down
from onnx_fp16.tuning.repair import Repaired
from onnx_fp16.tuning.search import Search
from onnx_fp16.tuning.trials import OutOfRuns, Trials
from onnx_fp16.verification.verdict import Verdict

_GROSS = 5  # Tolerances. Below this a probe may just be a harder input; above it, something has broken.
_FOR_GROSS, _FOR_MARGINAL = 0.1, 0.005  # Costs, where all weights are 1 and all matrix work is 1.
_QUICK = 0.02  # Nominal seconds. For a marginal error, only a probe this quick is worth a search.


def keep_state_updates(bench: Bench, findings: Findings, verdict: Verdict) -> Repaired:
    """A slow state stalls once its step is below the half type's resolution. Its update is only a few cheap nodes."""
    planner, flow = bench.planner, bench.planner.flow
    drifting = [sample for sample in verdict.missed if isinstance(sample.scenario, Stream)]

    def carries(step: Step) -> bool:
        return step.op not in MATRIX and not planner.facts.is_layer(step)

    kept: dict[str, Keep] = {}
    for sample in drifting:
        assert isinstance(sample.scenario, Stream)
        for given, returned in sample.scenario.states.items():
            after = set(flow.downstream([given], lambda step, value: value in step.data and carries(step)))
            keep = Keep(
                "state update", f"carries {given!r} from step to step; {planner.facts.half.stall_text}", exact=True
            )
            kept |= {
                step.key: keep
                for step in flow.upstream([returned], after.__contains__)
                if step in planner.facts.flexible
            }
    if not kept:
        return Repaired(findings, 0)
    before, wider = verdict.outcome.as_if_binding(drifting), findings.keeping(kept)
    after_score = bench.outcome(planner.plan(wider), list(before.by_sample), math.inf).score
    return Repaired(wider if after_score <= max(1, before.score / 2) else findings, 1)


def repair_probes(bench: Bench, findings: Findings, verdict: Verdict) -> Repaired:
    missed = {sample: check.score for sample, check in verdict.missed.items() if sample.change}
    is_gross = max(missed.values(), default=0) > _GROSS
    chosen = [probe for probe, score in missed.items() if (score > _GROSS if is_gross else probe.seconds < _QUICK)]
    if not chosen:
        return Repaired(findings, 0)
    outcome = verdict.outcome.as_if_binding(chosen)
    search = Search(Trials(bench, findings, outcome), outcome.score)
    search.trials.budget //= 2 if is_gross else 6
    with suppress(OutOfRuns):
        buy_down(search, _FOR_GROSS if is_gross else _FOR_MARGINAL)
    return Repaired(search.best, search.trials.runs)
