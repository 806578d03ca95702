"""One attempt at a conversion: the stages from the mended model to a verified file."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from onnx import ModelProto

from onnx_fp16.graph import edit
from onnx_fp16.graph.fusion import Fused, fuse
from onnx_fp16.graph.mend import Mended
from onnx_fp16.graph.optimise import optimise
from onnx_fp16.graph.passes import Context
from onnx_fp16.graph.types import HALF
from onnx_fp16.pipeline.run import Run
from onnx_fp16.pipeline.verdict import check_file
from onnx_fp16.precision.apply import apply_plan
from onnx_fp16.precision.onnxconverter import apply_with_library
from onnx_fp16.precision.plan import Findings, Plan
from onnx_fp16.precision.planner import Planner
from onnx_fp16.runtime.judge import Judge
from onnx_fp16.storage.reader import load
from onnx_fp16.storage.writer import write
from onnx_fp16.tuning.overflow import findings_from_ranges
from onnx_fp16.tuning.ranges import Range, measure_ranges
from onnx_fp16.tuning.repair import repair


class Attempt:
    """Making one writes `target`. Without a judge no model is run."""

    def __init__(self, run: Run, original: Mended, judge: Judge | None, target: Path, skip: Collection[str]) -> None:
        self.run, self.judge, self.target, config = run, judge, target, run.config
        self.findings, self.repair_runs = Findings(), 0
        self.ranges: dict[str, Range] | None = None
        with run.stage("optimise"):
            level = config.optimization_level
            if level and HALF in original.types.values():
                run.note("The model already has fp16 values, so its graph was not optimised.")
                level = 0
            context = Context(edit.copy(original.model), original.selection.protected, run.scratch)
            self.optimizations = optimise(context, level)
            fused = fuse(context, level, bool(judge and judge.backend.method == "cuda"), skip) if level else Fused()
            self.fusions = fused.counts
            for kind, why in fused.left_out.items():
                run.note(f"The fusion {kind} was left out: {why}.")
        with run.stage("plan"):
            self.planner = Planner(context.model, config, original.selection)
        if judge and config.fp16:
            with run.stage("ranges"):
                self.ranges = measure_ranges(judge, self.planner.flow)
                self.findings = findings_from_ranges(self.planner, self.ranges, config.converter == "native")
        self.write_and_verify()

    @property
    def fails(self) -> bool:
        """For a cause that another attempt might avoid."""
        return bool(self.checked and self.checked.needs_repair and self.checked.outcome.score > 1)

    def write_and_verify(self) -> None:
        run = self.run
        with run.stage("plan"):
            self.plan = self.planner.plan(self.findings)
        with run.stage("convert"):
            self.converted = self._realise(self.plan)
        with run.stage("write"):
            self.size = write(self.converted, self.target, run.config.external_data)
        self.checked = check_file(run, self.judge, load(self.target, run.scratch)) if self.judge else None

    def repaired(self) -> Attempt:
        config = self.run.config
        if self.checked and self.checked.needs_repair and config.repair and config.fp16:
            with self.run.stage("repair"):
                found = repair(self.planner, self.findings, self.checked.judge, self._realise, self.checked.outcome)
            self.repair_runs = found.runs
            if found.findings is not self.findings:
                self.findings = found.findings
                self.write_and_verify()
        return self

    def _realise(self, plan: Plan) -> ModelProto:
        native = self.run.config.converter == "native" or not self.run.config.fp16
        return (apply_plan if native else apply_with_library)(self.planner.flow.model, plan, self.run.scratch)
