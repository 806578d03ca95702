"""A slow state stalls once its step is below the half type's resolution. Its update is only a few cheap nodes."""

from __future__ import annotations

import math
from collections.abc import Iterator

from onnx_fp16.graph.flow import Step
from onnx_fp16.graph.operators import MATRIX, ops
from onnx_fp16.precision.plan import Findings, Keep
from onnx_fp16.precision.planner import Planner
from onnx_fp16.samples.scenario import Recurrence
from onnx_fp16.tuning.bisection import is_clear_gain
from onnx_fp16.tuning.plan_runner import Measured, PlanRunner
from onnx_fp16.verification.sample import Sample

_RECURRENT = ops("LSTM GRU RNN")


def keep_state_updates(runner: PlanRunner, start: Measured) -> Findings:
    """The findings with the update of each state that drifts in fp32, if that helps."""
    drifting = [sample for sample in start.comparison.missed if isinstance(sample.scenario, Recurrence)]
    kept = {key: keep for sample in drifting for key, keep in _updates(runner.planner, sample)}
    if not kept:
        return start.findings
    before, wider = start.comparison.without_leeway(drifting), start.findings.keeping(kept)
    runner.trials += 1
    after_score = runner.compare(runner.planner.plan(wider), list(before.by_sample), math.inf).score
    return wider if is_clear_gain(before.score, after_score) else start.findings


def _updates(planner: Planner, rollout: Sample) -> Iterator[tuple[str, Keep]]:
    """A recurrent operator holds its update inside, so it computes in fp32 too, though from rounded weights."""
    flow, facts = planner.flow, planner.facts
    assert isinstance(rollout.scenario, Recurrence)

    def carries(step: Step, value: str) -> bool:
        return value in step.data and (step.op in _RECURRENT or not (step.op in MATRIX or facts.is_layer(step)))

    for given, returned in rollout.scenario.states.items():
        after = set(flow.downstream([given], carries))
        reason = f"carries {given!r} from step to step; {facts.half.stall_text}"
        for step in flow.upstream([returned], after.__contains__):
            if step in facts.flexible:
                yield step.key, Keep("state update", reason, exact=step.op not in _RECURRENT)
