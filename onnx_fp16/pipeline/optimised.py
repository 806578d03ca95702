"""The second stage: the fp32 graph is optimised, and its values are measured."""

from __future__ import annotations

import glob
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from onnx_fp16.errors import warn
from onnx_fp16.graph import edit
from onnx_fp16.graph.fusion import Fused, fuse
from onnx_fp16.graph.optimise import run_passes
from onnx_fp16.graph.passes import Context
from onnx_fp16.pipeline.source import Source
from onnx_fp16.pipeline.workspace import Workspace
from onnx_fp16.precision.plan import Findings
from onnx_fp16.precision.planner import Planner
from onnx_fp16.tuning.overflow import findings_from_ranges
from onnx_fp16.tuning.ranges import Range, measure_ranges
from onnx_fp16.tuning.streams import rescale_streams
from onnx_fp16.verification.judge import Judge


@dataclass(frozen=True)
class Optimised:
    """An fp32 graph that is ready to be planned. Any number of candidates can be made from it."""

    planner: Planner
    """It holds the graph."""
    changes_by_pass: dict[str, int]
    fusions: dict[str, int]
    notes: list[str]
    ranges: Mapping[str, Range] | None
    """None if no model was run."""
    findings: Findings
    """What follows from the ranges."""


def optimise(workspace: Workspace, source: Source, judge: Judge | None, without: Collection[str] = ()) -> Optimised:
    """`without` names the kinds of fusion to leave out. Without a judge, no model is run."""
    config, target, original = workspace.config, workspace.target, source.canonical
    level, notes = config.optimization_level, []
    if level and target.half.tensor_type in original.types.values():
        label = target.half.label
        notes.append(f"The model already has {label} values, so its graph was not optimised. --reconvert starts anew.")
        level = 0
    if source.half_io and config.fp16 and config.keep_io_types:
        inputs = {value.name for value in original.model.graph.input}
        kept = [name for name in source.half_io if name in inputs or not config.output_dtype]
        config = replace(config, half_io=[*config.half_io, *map(glob.escape, kept)])

    with workspace.stage("optimise"):
        context = Context(edit.copy(original.model), original.selection.protected, workspace.scratch)
        changes = run_passes(context, level)
        fusions = [fusion for fusion in target.fusions if fusion.level <= level and fusion.kind not in without]
        has_cuda = judge is not None and judge.backend.method == "cuda"
        fused = fuse(context, fusions, has_cuda) if fusions else Fused()
    notes += [f"The fusion {kind} was left out: {why}." for kind, why in fused.left_out.items()]
    if config.fp16 and judge is None:
        for fusion in fusions:
            if fusion.narrows and fusion.kind in fused.counts:
                warn(f"{fusion.kind} was fused without verification, and {fusion.narrows}. Verify, or use --level 1.")

    with workspace.stage("plan"):
        planner = Planner(context.model, config, original.selection, target)
    ranges, findings = None, Findings()
    if judge and config.fp16:
        with workspace.stage("ranges"):
            ranges = measure_ranges(judge, planner.flow)
            streams = rescale_streams(planner, ranges, workspace.scratch) if config.converter == "native" else None
            if streams:
                planner = Planner(streams.model, config, original.selection, target)
                ranges = measure_ranges(judge, planner.flow)
                changes = changes | {rescale_streams.__name__: len(streams.notes)}
                notes += streams.notes
            findings = findings_from_ranges(planner, ranges, may_rescale=config.converter == "native")
    return Optimised(planner, changes, fused.counts, notes, ranges, findings)
