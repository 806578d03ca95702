"""A slow state stalls once its step is below the half type's resolution. Its update is only a few cheap nodes."""

from __future__ import annotations

import math

from onnx_fp16.graph.flow import Step
from onnx_fp16.graph.operators import MATRIX
from onnx_fp16.precision.plan import Findings, Keep
from onnx_fp16.samples.scenario import Recurrence
from onnx_fp16.tuning.bisection import is_clear_gain
from onnx_fp16.tuning.plan_runner import Measured, PlanRunner


def keep_state_updates(runner: PlanRunner, start: Measured) -> Findings:
    """The findings with the update of each state that drifts in fp32, if that helps."""
    planner, flow, findings = runner.planner, runner.planner.flow, start.findings
    drifting = [sample for sample in start.comparison.missed if isinstance(sample.scenario, Recurrence)]

    def carries(step: Step) -> bool:
        return step.op not in MATRIX and not planner.facts.is_layer(step)

    kept: dict[str, Keep] = {}
    for sample in drifting:
        assert isinstance(sample.scenario, Recurrence)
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
        return findings
    before, wider = start.comparison.without_leeway(drifting), findings.keeping(kept)
    runner.trials += 1
    after_score = runner.compare(planner.plan(wider), list(before.by_sample), math.inf).score
    return wider if is_clear_gain(before.score, after_score) else findings
