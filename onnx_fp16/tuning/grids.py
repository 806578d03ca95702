"""A model that quantises its activations amplifies any rounding before a quantiser, so no search there pays."""

from __future__ import annotations

from onnx_fp16.precision.plan import Findings, Keep
from onnx_fp16.precision.rules.quantisation import RULE
from onnx_fp16.tuning.plan_runner import Measured, PlanRunner


def keep_all_before_grids(runner: PlanRunner, start: Measured) -> Findings:
    """Only where most of the work is in integers, so that there is little to lose."""
    facts = runner.planner.facts
    if not facts.quantised.before_a_grid or not start.comparison.is_unsafe:
        return start.findings
    work = runner.workload.work
    if sum(work.get(step.key, 0.0) for step in set(facts.quantised.on_a_grid)) <= sum(work.values()) / 2:
        return start.findings
    reason = f"in {facts.half.label} it moves values to other points of a quantiser's grid, which the model amplifies"
    keep = Keep(RULE, reason, exact=True, all_digits=True)
    return start.findings.keeping({step.key: keep for step in facts.quantised.before_a_grid if step in facts.flexible})
