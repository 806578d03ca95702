"""The stages of a conversion, in order."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from onnx import ModelProto

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.graph import edit
from onnx_fp16.graph.mend import Mended, mend
from onnx_fp16.graph.optimise import optimise
from onnx_fp16.graph.passes import Context
from onnx_fp16.graph.types import HALF, infer_types
from onnx_fp16.pipeline import reporting
from onnx_fp16.pipeline.run import Run, start_run
from onnx_fp16.pipeline.verdict import check_file, start_judge
from onnx_fp16.precision.apply import apply_plan
from onnx_fp16.precision.onnxconverter import apply_with_library
from onnx_fp16.precision.plan import Findings, Plan
from onnx_fp16.precision.planner import Planner
from onnx_fp16.report import Report
from onnx_fp16.runtime.judge import Judge
from onnx_fp16.runtime.samples import SampleSource
from onnx_fp16.storage.reader import Loaded, ModelSource, load
from onnx_fp16.storage.writer import write
from onnx_fp16.tuning.overflow import findings_from_ranges
from onnx_fp16.tuning.ranges import measure_ranges
from onnx_fp16.tuning.repair import repair


def convert(source: ModelSource, target: Path, config: OptimizationConfig, samples: SampleSource | None) -> Report:
    """Write `target`, in a folder that is the caller's to publish, whatever the verdict."""
    with start_run(config) as run:
        with run.stage("load"):
            loaded = load(source, run.scratch)
        return convert_loaded(run, loaded, target, samples)


def convert_loaded(run: Run, source: Loaded, target: Path, samples: SampleSource | None) -> Report:
    config = run.config
    with run.stage("load"):
        original = mend(source, config)
    judge = start_judge(run, original.model, samples, probe=config.fp16) if config.verify else None
    with run.stage("optimise"):
        model, optimizations = _optimised(run, original)
    with run.stage("plan"):
        planner = Planner(model, config, original.selection)
        findings, ranges = Findings(), None
    if judge and config.fp16:
        with run.stage("ranges"):
            ranges = measure_ranges(judge, planner.flow)
            findings = findings_from_ranges(planner, ranges, may_rescale=config.converter == "native")
    result = _written(run, planner, findings, target, judge)
    repair_runs = 0
    if judge and result.checked and result.checked.is_repairable and config.repair and config.fp16:
        with run.stage("repair"):
            repaired = repair(planner, findings, judge, partial(_realise, run, model), result.checked.outcome)
        repair_runs = repaired.runs
        result = _written(run, planner, repaired.findings, target, judge)
    with run.stage("report"):
        return reporting.of_conversion(run, source, planner, result, ranges, optimizations, repair_runs)


def _optimised(run: Run, original: Mended) -> tuple[ModelProto, dict[str, int]]:
    model, level = edit.copy(original.model), run.config.optimization_level
    if level and HALF in infer_types(model).values():
        run.notes.append("The model already has fp16 values, so its graph was not optimised.")
        level = 0
    return model, optimise(Context(model, original.selection.protected, run.scratch), level)


def _realise(run: Run, model: ModelProto, plan: Plan) -> ModelProto:
    native = run.config.converter == "native" or not run.config.fp16
    return (apply_plan if native else apply_with_library)(model, plan, run.scratch)


def _written(run: Run, planner: Planner, findings: Findings, target: Path, judge: Judge | None) -> reporting.Written:
    with run.stage("plan"):
        plan = planner.plan(findings)
    with run.stage("convert"):
        converted = _realise(run, planner.flow.model, plan)
    with run.stage("write"):
        size = write(converted, target, run.config.external_data)
    checked = check_file(run, judge, load(target, run.scratch)) if judge else None
    return reporting.Written(plan, converted, size, checked)
