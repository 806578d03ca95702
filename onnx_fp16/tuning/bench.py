"""What every search needs to try a plan."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import cached_property

from onnx_fp16.graph.flow import Step
from onnx_fp16.precision.plan import Plan
from onnx_fp16.precision.planner import Planner
from onnx_fp16.samples.scenario import ONCE
from onnx_fp16.tuning.deadline import Deadline
from onnx_fp16.tuning.stretches import ApplyPlan, Stretches
from onnx_fp16.verification.evidence import Sample
from onnx_fp16.verification.judge import Judge
from onnx_fp16.verification.outcome import Outcome
from onnx_fp16.verification.selections import before_selections, selecting_steps
from onnx_fp16.verification.workload import Workload, sketch_workload


class Bench(ExitStack):
    """It holds loaded models until it is closed."""

    def __init__(self, planner: Planner, judge: Judge, apply: ApplyPlan, deadline: Deadline) -> None:
        super().__init__()
        self.planner, self.judge, self.deadline, self._apply = planner, judge, deadline, apply

    @cached_property
    def workload(self) -> Workload:
        return sketch_workload(self.judge, self.planner.flow)

    def outcome(self, plan: Plan, samples: Sequence[Sample], give_up_above: float) -> Outcome:
        in_stretches = None
        if self._runs_in_stretches and all(sample.scenario is ONCE for sample in samples):
            in_stretches = self.judge.tally(self._stretches.runner_of(plan), samples, give_up_above)
            if not in_stretches.fault:
                return in_stretches
        whole = self.judge.compare(self._apply(self.planner.flow.model, plan), samples, give_up_above)
        # onnxruntime's shape inference may refuse a part of a graph that it takes whole.
        if in_stretches and not whole.fault:
            self._runs_in_stretches = False
        return whole

    @cached_property
    def _stretches(self) -> Stretches:
        return self.enter_context(closing(Stretches(self.planner.flow, self.workload, self.judge, self._apply)))

    @cached_property
    def _runs_in_stretches(self) -> bool:
        """A GPU optimises across any border. And excusing a near tie in a selection needs the whole model."""
        planner = self.planner
        if self.judge.backend.method != "simulated" or planner.config.converter != "native":
            return False
        selecting = selecting_steps(planner.flow, planner.facts.half)
        return not any(map(self._may_round, before_selections(planner.flow, selecting)))

    def _may_round(self, step: Step) -> bool:
        if keep := self.planner.static.get(step.key):
            return not keep.exact and any(port.value in self.planner.flow.stored for port in step.reads)
        return step in self.planner.facts.flexible
