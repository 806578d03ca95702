"""Records a candidate's decisions for a plan file, and makes a candidate from recorded ones without any search."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from onnx_fp16.errors import InputError, suggestion, warn
from onnx_fp16.graph import walk
from onnx_fp16.graph.flow import Step
from onnx_fp16.pipeline.candidate import Candidate, written
from onnx_fp16.pipeline.optimised import Optimised, rewritten, with_streams_scaled
from onnx_fp16.pipeline.source import Source
from onnx_fp16.pipeline.workspace import Workspace
from onnx_fp16.plans.file import GraphPlan, KeptEntry, RescaledEntry, StreamEntry
from onnx_fp16.plans.fingerprint import fingerprint, first_difference
from onnx_fp16.precision.plan import Findings, Keep, Rescale
from onnx_fp16.precision.planner import Planner
from onnx_fp16.tuning.overflow import linear_positions
from onnx_fp16.tuning.streams import StreamScales


def record(source: Source, candidate: Candidate) -> GraphPlan:
    plan, streams = candidate.plan, candidate.graph.streams
    kept, rescaled = [], []
    for step in candidate.graph.planner.steps:
        node = walk.label(step.node)
        if keep := plan.kept.get(step.key):
            kept.append(
                KeptEntry(
                    output=step.key,
                    node=node,
                    op=step.op,
                    weights="fp32" if keep.exact else "half",
                    rule=keep.rule,
                    reason=keep.reason,
                )
            )
        if scale := plan.rescaled.get(step.key):
            rescaled.append(
                RescaledEntry(
                    output=step.key,
                    node=node,
                    input_shift=scale.input_shift,
                    weight_shift=scale.weight_shift,
                    reason=scale.reason,
                )
            )
    return GraphPlan(
        fusions=dict(candidate.graph.fusions),
        kept_fp32=kept,
        rescaled=rescaled,
        streams=[
            StreamEntry(value=value, shift=bits, reason=note)
            for (value, bits), note in zip(streams.bits.items(), streams.notes, strict=True)
        ],
        large_values=sorted(streams.large),
        fingerprint=fingerprint(source.canonical.model),
    )


def replay(workspace: Workspace, source: Source, saved: GraphPlan, like: Path) -> Candidate:
    if difference := first_difference(saved.fingerprint, fingerprint(source.canonical.model)):
        raise InputError(f"The plan was made for another graph: {difference}.")
    graph = _graph(workspace, source, saved)
    with workspace.stage("plan"):
        decided = _decisions(graph.planner, saved)
        plan = graph.planner.replay(decided.kept, decided.rescaled)
    if added := [step for step in graph.planner.steps if step.key in plan.kept.keys() - decided.kept.keys()]:
        warn(
            f"The plan no longer fits the weights, so {len(added)} more nodes stay in fp32. For "
            f"{walk.label(added[0].node)!r}, {plan.kept[added[0].key].reason}. Save a new plan."
        )
    return written(workspace, graph, decided, plan, like)


def _graph(workspace: Workspace, source: Source, saved: GraphPlan) -> Optimised:
    kinds = [fusion.kind for fusion in workspace.target.fusions]
    for kind in saved.fusions:
        if kind not in kinds:
            raise InputError(f"The plan names a fusion {kind!r} that does not exist.{suggestion(kind, kinds)}")
    graph = rewritten(workspace, source, without=[kind for kind in kinds if not saved.fusions.get(kind)])
    for kind, count in saved.fusions.items():
        if (made := graph.fusions.get(kind, 0)) != count:
            warn(f"The plan has {count} of the fusion {kind}, and the model got {made}.")
    if not saved.streams:
        return graph
    bits = {stream.value: stream.shift for stream in saved.streams}
    scales = StreamScales(frozenset(saved.large_values), bits, [stream.reason for stream in saved.streams])
    return with_streams_scaled(workspace, graph, scales)


def _decisions(planner: Planner, saved: GraphPlan) -> Findings:
    steps = _steps_named(planner, [*saved.kept_fp32, *saved.rescaled])
    kept = {entry.output: Keep(entry.rule, entry.reason, entry.weights == "fp32") for entry in saved.kept_fp32}
    rescaled = {}
    for entry in saved.rescaled:
        positions = linear_positions(planner.facts, steps[entry.output])
        if positions is None:
            raise InputError(f"The plan rescales {entry.output!r}, which is not a product with a stored weight.")
        rescaled[entry.output] = Rescale(positions, entry.input_shift, entry.weight_shift, entry.reason)
    return Findings(kept, rescaled)


def _steps_named(planner: Planner, entries: Sequence[KeptEntry | RescaledEntry]) -> dict[str, Step]:
    known = {step.key: step for step in planner.steps}
    named: dict[str, Step] = {}
    for name in (entry.output for entry in entries):
        if name not in known:
            hint = suggestion(name, list(known))
            raise InputError(f"The plan names {name!r}, but no float node of the optimised graph returns that.{hint}")
        if name in named:
            raise InputError(f"The plan has two decisions for {name!r}.")
        named[name] = known[name]
    return named
