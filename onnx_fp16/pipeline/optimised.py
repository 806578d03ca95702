"""The fp32 graph is optimised, and its values are measured."""

from __future__ import annotations

import glob
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from onnx_fp16.errors import warn
from onnx_fp16.graph import edit
from onnx_fp16.graph.canonical import canonicalise
from onnx_fp16.graph.flow import Step
from onnx_fp16.graph.fusion import Fused, fuse
from onnx_fp16.graph.opset import raised
from onnx_fp16.graph.optimise import run_passes
from onnx_fp16.graph.passes import Context
from onnx_fp16.pipeline.source import Source
from onnx_fp16.pipeline.workspace import Workspace
from onnx_fp16.precision.plan import Findings
from onnx_fp16.precision.planner import Planner
from onnx_fp16.tuning.overflow import findings_from_ranges
from onnx_fp16.tuning.ranges import Origins, Range, Readings, take_readings
from onnx_fp16.tuning.streams import StreamScales, find_stream_scales, rescale_streams
from onnx_fp16.verification.judge import Judge

STREAM_SCALING = "rescale_streams"
"""The name of that rewrite, beside those of the passes and the fusions."""


@dataclass(frozen=True)
class Optimised:
    """An fp32 graph that is ready to be planned. Any number of candidates can be made from it."""

    planner: Planner
    """It holds the graph."""
    changes_by_pass: dict[str, int]
    fusions: dict[str, int]
    declined: Mapping[str, tuple[str, str]]
    """For each node that nearly matched a fusion, its kind and why it was declined."""
    notes: list[str]
    ranges: Mapping[str, Range] | None
    """None if no model was run."""
    streams: StreamScales
    findings: Findings
    """What follows from the ranges."""

    @property
    def idle_steps(self) -> list[Step]:
        """Those in a branch that no sample takes."""
        flow, ranges = self.planner.flow, self.ranges
        inner = (step for step in self.planner.steps if step.writes and flow.home[step.key] is not flow.model.graph)
        return [] if ranges is None else [step for step in inner if not any(p.value in ranges for p in step.writes)]


def optimise(
    workspace: Workspace,
    source: Source,
    judge: Judge | None,
    without: Collection[str],
    known: dict[frozenset[str], Readings],
) -> Optimised:
    """`without` names the rewrites to leave out. Without a judge, no model is run.

    `known` has what earlier calls measured, by the fusions that they left out. This call adds to it.
    """
    graph = rewritten(workspace, source, without)
    config = workspace.config
    if not config.fp16:
        return graph
    if judge is None:
        for fusion in workspace.target.fusions:
            if fusion.narrows and fusion.kind in graph.fusions:
                warn(f"{fusion.kind} was fused without verification, and {fusion.narrows}. Verify, or use --level 1.")
        return graph

    may_rescale = config.converter == "native"
    with workspace.stage("ranges"):
        left_out = frozenset(without) - {STREAM_SCALING}
        readings = known[left_out] = take_readings(judge, graph.planner.flow, known.get(left_out))
        ranges = readings.ranges(graph.planner.flow, judge.target)
        may_scale_streams = may_rescale and STREAM_SCALING not in without
        if may_scale_streams and (streams := find_stream_scales(graph.planner, ranges, workspace.scratch)).bits:
            graph, origins = with_streams_scaled(workspace, graph, streams)
            flow = graph.planner.flow
            readings = readings.carried_over(flow, origins, judge.target) or take_readings(judge, flow)
            ranges = readings.ranges(flow, judge.target)
        return replace(graph, ranges=ranges, findings=findings_from_ranges(graph.planner, ranges, may_rescale))


def rewritten(workspace: Workspace, source: Source, without: Collection[str]) -> Optimised:
    """The source at its new opset, after the passes and the fusions. Nothing has been measured on it."""
    config, target, original = workspace.config, workspace.target, source.canonical
    level, notes = config.optimization_level, []
    if level and target.half.tensor_type in original.types.values():
        label = target.half.label
        notes.append(f"The model already has {label} values, so its graph was not optimised. --reconvert starts anew.")
        level = 0
    if level > max(fusion.level for fusion in target.fusions):
        notes.append(f"Level {level} fuses nothing more for {target.label}, which gets only standard operators.")
    if source.half_io and config.fp16 and config.keep_io_types:
        inputs = {value.name for value in original.model.graph.input}
        kept = [name for name in source.half_io if name in inputs or not config.output_dtype]
        config = replace(config, half_io=[*config.half_io, *map(glob.escape, kept)])

    with workspace.stage("optimise"):
        model, selection = edit.copy(original.model), original.selection
        if config.opset:
            model = canonicalise(replace(source.loaded, model=raised(model, config.opset))).model
            selection = selection.following(original.model, model)
        context = Context(model, selection.protected, workspace.scratch)
        changes = run_passes(context, level)
        fusions = [fusion for fusion in target.fusions if fusion.level <= level and fusion.kind not in without]
        fused = fuse(context, fusions) if level else Fused()
    with workspace.stage("plan"):
        planner = Planner(context.model, config, selection, target)
    return Optimised(planner, changes, fused.counts, fused.declined, notes, None, StreamScales(), Findings())


def with_streams_scaled(workspace: Workspace, graph: Optimised, streams: StreamScales) -> tuple[Optimised, Origins]:
    old = graph.planner
    model, origins = rescale_streams(old, streams, workspace.scratch)
    scaled = replace(
        graph,
        planner=Planner(model, old.config, old.selection, workspace.target),
        changes_by_pass=graph.changes_by_pass | {STREAM_SCALING: len(streams.bits)},
        notes=[*graph.notes, *streams.notes],
        streams=streams,
    )
    return scaled, origins
