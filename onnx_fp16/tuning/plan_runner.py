"""Runs plans of one graph in memory, and compares each with the reference."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from onnx_fp16.graph.flow import Step
from onnx_fp16.precision.plan import Findings, Plan
from onnx_fp16.precision.planner import Planner
from onnx_fp16.report.data import AIM
from onnx_fp16.samples.scenario import ONCE, Recurrence
from onnx_fp16.tuning.deadline import Deadline
from onnx_fp16.tuning.segment_cache import ApplyPlan, SegmentCache
from onnx_fp16.verification.comparison import Comparison
from onnx_fp16.verification.judge import Judge
from onnx_fp16.verification.sample import Sample
from onnx_fp16.verification.selections import before_selections, selecting_steps
from onnx_fp16.verification.workload import Workload, sketch_workload

ENOUGH_ROWS = 48
"""A repair on fewer rows fits them too closely, so more are made. Of many samples, so many measure its result."""


class Measured(NamedTuple):
    """Findings, with what the plan that is made from them gives."""

    findings: Findings
    comparison: Comparison


class PlanRunner:
    """It holds loaded models until it is closed."""

    def __init__(
        self, planner: Planner, judge: Judge, apply: ApplyPlan, deadline: Deadline, idle: Collection[Step]
    ) -> None:
        """No sample reaches the `idle` steps, so no trial can show anything of them."""
        self.idle = idle
        self.planner, self.judge, self.deadline, self._apply = planner, judge, deadline, apply
        self.trials = 0
        """How many plans have been tried on it."""

    @cached_property
    def workload(self) -> Workload:
        return sketch_workload(self.judge, self.planner.flow)

    def measure(self, findings: Findings, earlier: Comparison) -> Measured:
        """The whole model, on all the evidence but what is left to the check, which keeps its `earlier` figures.

        That is what costs much and was well within tolerance: a long run, or a sample that is not among the hardest.
        """
        self.close()  # Its memory is needed, and the segments load again if there is another trial.
        model = self._apply(self.planner.flow.model, self.planner.plan(findings))
        evidence, scores = self.judge.evidence, earlier.scores()
        long_runs = [each for each in evidence.rollouts if isinstance(each.scenario, Recurrence)]
        easiest = [each for each in scores if not each.is_derived][ENOUGH_ROWS:]
        settled = [each for each in (*easiest, *long_runs) if scores.get(each, 1) <= AIM]
        found = self.judge.compare_on_everything(model, but=set(settled))
        kept = earlier.within(replace(evidence, samples=settled, rollouts=[], probes=[]))
        return Measured(findings, found.with_more(replace(kept, evidence=evidence)) if kept and settled else found)

    def compare(self, plan: Plan, samples: Sequence[Sample], give_up_above: float) -> Comparison:
        in_segments = None
        if self._runs_in_segments and all(sample.scenario is ONCE for sample in samples):
            in_segments = self.judge.tally(self._segments.runner_of(plan), samples, give_up_above)
            if not in_segments.fault:
                return in_segments
        whole = self.judge.compare(self._apply(self.planner.flow.model, plan), samples, give_up_above)
        # onnxruntime's shape inference may refuse a part of a graph that it takes whole.
        if in_segments and not whole.fault:
            self._runs_in_segments = False
        return whole

    def close(self) -> None:
        if "_segments" in vars(self):
            self._segments.close()

    @cached_property
    def _segments(self) -> SegmentCache:
        return SegmentCache(self.planner.flow, self.workload, self.judge, self._apply)

    @cached_property
    def _runs_in_segments(self) -> bool:
        """A GPU optimises across any border. And excusing a near tie in a selection needs the whole model."""
        planner = self.planner
        if not self.judge.backend.is_simulated or planner.config.converter != "native":
            return False
        selecting = selecting_steps(planner.flow, planner.facts.half)
        return not any(map(self._may_round, before_selections(planner.flow, selecting)))

    def _may_round(self, step: Step) -> bool:
        if keep := self.planner.static.get(step.key):
            return not keep.exact and any(port.value in self.planner.flow.stored for port in step.reads)
        return step in self.planner.facts.flexible
