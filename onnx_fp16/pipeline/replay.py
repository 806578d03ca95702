"""Records a candidate's decisions for a plan file, and makes a candidate from recorded ones without any search."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from msgspec import UNSET

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.errors import InputError, suggestion, warn
from onnx_fp16.graph import walk
from onnx_fp16.pipeline.candidate import Candidate
from onnx_fp16.pipeline.optimised import Optimised, rewritten, with_streams_scaled
from onnx_fp16.pipeline.source import Source
from onnx_fp16.pipeline.workspace import Workspace
from onnx_fp16.plans.file import DECIDING_SETTINGS, GraphPlan, KeptEntry, RescaledEntry, StreamEntry
from onnx_fp16.plans.fingerprint import fingerprint, first_difference
from onnx_fp16.precision.partial_sums import possible_parts
from onnx_fp16.precision.plan import Findings, Keep, Rescale
from onnx_fp16.precision.planner import BLOCKED, OFF, Planner
from onnx_fp16.targets.common import STANDARD_FUSIONS
from onnx_fp16.tuning.overflow import linear_positions
from onnx_fp16.tuning.streams import StreamScales


def record(source: Source, candidate: Candidate, config: OptimizationConfig) -> GraphPlan:
    plan, streams = candidate.plan, candidate.graph.streams
    kept, rescaled, splittable = [], [], candidate.graph.planner.splittable_products
    for step in candidate.graph.planner.steps:
        node = walk.label(step.node)
        if keep := plan.kept.get(step.key):
            kept.append(
                KeptEntry(
                    output=step.key,
                    node=node,
                    op=step.op,
                    weights="fp32" if keep.exact else "half",
                    split=step.key in plan.split_products if step.key in splittable else UNSET,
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
        partial_sums=dict(plan.partial_sums),
        streams=[
            StreamEntry(value=value, shift=bits, reason=note)
            for (value, bits), note in zip(streams.bits.items(), streams.notes, strict=True)
        ],
        large_values=sorted(streams.large),
        fingerprint=fingerprint(source.canonical.model),
        decided_for={name: getattr(config, name) for name in DECIDING_SETTINGS},
        nodes=[step.key for step in candidate.graph.planner.steps],
    )


def replay(workspace: Workspace, source: Source, saved: GraphPlan) -> Candidate:
    unlisted = tuple(f"input {name} " for name in source.unlisted)  # A plan of 0.2.0 has these among the inputs.
    planned = [line for line in saved.fingerprint if not line.startswith(unlisted)]
    if difference := first_difference(planned, fingerprint(source.canonical.model)):
        raise InputError(f"The plan was made for another graph: {difference}.")
    graph = _graph(workspace, source, saved)
    planner = graph.planner
    with workspace.stage("plan"):
        decided = _decisions(planner, saved, source.canonical.types)
        plan = planner.replay(_undecided(planner, saved) | dict(decided.kept), decided.rescaled, _parts(planner, saved))
    unplanned = plan.kept.keys() - decided.kept.keys() - planner.by_settings.keys()
    if added := [step for step in planner.steps if step.key in unplanned]:
        warn(
            f"The plan no longer fits the weights or the target, so {len(added)} more nodes stay in fp32. For "
            f"{walk.label(added[0].node)!r}, {plan.kept[added[0].key].reason}. Save a new plan."
        )
    return Candidate(graph, decided, plan)


def _graph(workspace: Workspace, source: Source, saved: GraphPlan) -> Optimised:
    kinds = [fusion.kind for fusion in workspace.target.fusions]
    for kind in saved.fusions:
        if kind not in (*kinds, *(fusion.kind for fusion in STANDARD_FUSIONS)):
            raise InputError(f"The plan names a fusion {kind!r} that does not exist.{suggestion(kind, kinds)}")
    graph = rewritten(workspace, source, without=[kind for kind in kinds if not saved.fusions.get(kind)])
    for kind, count in saved.fusions.items():
        if (made := graph.fusions.get(kind, 0)) != count:
            warn(f"The plan has {count} of the fusion {kind}, and the model got {made}.")
    if not saved.streams:
        return graph
    bits = {stream.value: stream.shift for stream in saved.streams}
    scales = StreamScales(frozenset(saved.large_values), bits, [stream.reason for stream in saved.streams])
    return with_streams_scaled(workspace, graph, scales)[0]


def _decisions(planner: Planner, saved: GraphPlan, in_source: Collection[str]) -> Findings:
    """`in_source` names the values of the source graph."""
    steps, named = (
        {step.key: step for step in planner.steps},
        [e.output for e in saved.kept_fp32] + [e.output for e in saved.rescaled],
    )
    if twice := [name for name, count in Counter(named).items() if count > 1]:
        raise InputError(f"The plan has two decisions for {twice[0]!r}.")
    gone = [name for name in (*named, *saved.partial_sums) if name not in steps]
    for name in gone:
        if name not in (in_source if saved.nodes is None else saved.nodes):
            hint = suggestion(name, list(steps))
            raise InputError(f"The plan names {name!r}, but no float node of the optimised graph returns that.{hint}")
    if gone:
        warn(
            f"The plan no longer fits the weights: {len(gone)} of its nodes, such as {gone[0]!r}, are now optimised "
            "away. Save a new plan."
        )

    kept, rescaled = {}, {}
    for keep in (entry for entry in saved.kept_fp32 if entry.output in steps):
        if keep.rule in (BLOCKED, OFF.rule) and keep.output not in planner.by_settings:
            raise InputError(
                f"The plan keeps {keep.output!r} in fp32 because {keep.reason}, which its settings no longer say. "
                "Save a new plan."
            )
        is_exact = keep.weights == "fp32"
        kept[keep.output] = Keep(keep.rule, keep.reason, is_exact, is_exact if keep.split is UNSET else keep.split)
    for entry in (entry for entry in saved.rescaled if entry.output in steps):
        positions = linear_positions(planner.facts, steps[entry.output])
        if positions is None:
            raise InputError(f"The plan rescales {entry.output!r}, which is not a product with a stored weight.")
        rescaled[entry.output] = Rescale(positions, entry.input_shift, entry.weight_shift, entry.reason)
    return Findings(kept, rescaled)


def _parts(planner: Planner, saved: GraphPlan) -> dict[str, int]:
    steps = {step.key: step for step in planner.steps}
    for name, count in saved.partial_sums.items():
        if name in steps and count not in (options := possible_parts(planner.facts, steps[name])):
            raise InputError(f"The plan adds {name!r} up in {count} parts, and only {options} are possible.")
    return {name: count for name, count in saved.partial_sums.items() if name in steps}


def _undecided(planner: Planner, saved: GraphPlan) -> dict[str, Keep]:
    """Nothing is known of a node that had been optimised away when the plan was made, so it stays in fp32."""
    if saved.nodes is None:
        return {}
    unknown = {step.key for step in planner.steps}.difference(saved.nodes, (entry.output for entry in saved.rescaled))
    reason = "the graph had no such node when the plan was made"
    return dict.fromkeys(unknown, Keep("not in the plan", reason, exact=True, all_digits=True))
