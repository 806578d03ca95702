"""Excuses near ties after TopK, NonMaxSuppression, ArgMax and NonZero, and nothing else.

A near tie reorders or drops rows, and an output can look wholly wrong for it. So the reference is run
again and made to select what the candidate selected, which matches the rows. Then its outputs are held
to the tolerance as usual, and each forced choice must be one that its own values nearly made.

For example, the reference scores two boxes 0.7001 and 0.7000, and the candidate, which cannot tell them apart,
returns the second first. Forced to do the same, the reference returns the same rows. The invariant is that the
candidate supplies only indices: every value that it is compared with is still computed by the fp32 model.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from onnx_fp16.graph import edit, types, walk
from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.graph.operators import COMPARISONS, MOVES, ops
from onnx_fp16.runtime.feeds import Feed, Outputs
from onnx_fp16.targets import HalfType
from onnx_fp16.verification.compare.gates import near_tie_tolerance

_CHOOSERS = ops("TopK ArgMax ArgMin NonMaxSuppression")
_THRESHOLDS = COMPARISONS - {"Equal"}
_LOGIC = MOVES | ops("And Or Not Cast")


@dataclass(frozen=True)
class Choice:
    """One selecting node, in the reference and in the candidate."""

    reference: Step
    candidate: Step

    @property
    def forced(self) -> str:
        return f"{self.reference.outputs[-1]}:forced"


def pair_choices(reference: Flow, candidate: Flow, half: HalfType) -> list[Choice]:
    """None unless both models select in the same way."""
    ours, theirs = choosers(reference, half), choosers(candidate, half)
    by_name = {walk.label(step.node): step for step in theirs}
    if all(walk.label(step.node) in by_name for step in ours):
        theirs = [by_name[walk.label(step.node)] for step in ours]
    if [_settings(step.node) for step in ours] != [_settings(step.node) for step in theirs]:
        return []
    return [Choice(*pair) for pair in zip(ours, theirs, strict=True)]


def expose(model: ModelProto, steps: list[Step]) -> None:
    """Return what the steps read and choose."""
    returned = {value.name for value in model.graph.output}
    names = dict.fromkeys(name for step in steps for name in (*step.inputs, step.outputs[-1]) if name)
    model.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in names if name not in returned)


def force(model: ModelProto, choices: list[Choice]) -> None:
    """Make the reference take each choice from an input. It still returns its own, under another name."""
    expose(model, [choice.reference for choice in choices])
    build = edit.Builder(model)
    by_output = {choice.reference.outputs[-1]: choice for choice in choices}
    for node in model.graph.node:
        build.add(node)
        if choice := by_output.get(node.output[-1]):
            element = TensorProto.BOOL if node.op_type in _THRESHOLDS else TensorProto.INT64
            model.graph.input.append(helper.make_tensor_value_info(choice.forced, element, None))
            build("Identity", choice.forced, output=node.output[-1])
            if node.op_type == "TopK":
                axis = walk.attribute(node, "axis", -1)
                build("GatherElements", node.input[0], choice.forced, axis=axis, output=node.output[0])
            node.output[:] = [f"{name}:own" for name in node.output]
            model.graph.output.append(helper.make_empty_tensor_value_info(node.output[-1]))
    edit.set_nodes(model.graph, build.take())


def forced_feed(choices: list[Choice], candidate: Outputs) -> Feed:
    return {choice.forced: candidate[choice.candidate.outputs[-1]] for choice in choices}


def tolerance_needed(choice: Choice, reference: Outputs, candidate: Outputs) -> float:
    """The least tolerance at which the candidate's choice is a near tie of the reference's."""
    step = choice.reference
    own, forced = reference[f"{step.outputs[-1]}:own"], candidate[choice.candidate.outputs[-1]]
    if np.array_equal(own, forced):
        return 0.0
    values = [reference[name].astype(np.float64) for name in step.inputs if name]
    if step.op == "NonMaxSuppression":
        # Suppression is a chain of near ties in score and overlap, so its inputs are held close instead.
        theirs = [candidate[name].astype(np.float64) for name in choice.candidate.inputs if name]
        if [a.shape for a in values] != [b.shape for b in theirs]:
            return np.inf
        pairs = zip(values, theirs, strict=True)
        return max(near_tie_tolerance(np.abs(a - b), np.abs(a).max(initial=0) / 4) for a, b in pairs)
    if own.shape != forced.shape:
        return np.inf
    if step.op in _THRESHOLDS:
        left, right = (np.broadcast_to(side, own.shape)[own != forced] for side in values)
        return near_tie_tolerance(np.abs(left - right), np.maximum(np.abs(right), max(map(_spread, values))))
    axis = walk.attribute(step.node, "axis", -1 if step.op == "TopK" else 0)
    if own.ndim < values[0].ndim:
        own, forced = np.expand_dims(own, axis), np.expand_dims(forced, axis)
    best, chosen = (np.sort(np.take_along_axis(values[0], at, axis), axis) for at in (own, forced))
    ranked = np.abs(np.take_along_axis(values[0], own, axis) - np.take_along_axis(values[0], forced, axis))
    gaps = ranked if walk.attribute(step.node, "sorted", 1) else np.abs(best - chosen)
    return near_tie_tolerance(gaps, max(_spread(values[0]), 0.1 * float(np.abs(best).max(initial=0))))


def _spread(values: np.ndarray) -> float:
    ordinary = values[np.abs(values) < 1e4]  # Masks and their stand-ins apart.
    return float(ordinary.std()) if ordinary.size else 0.0


def choosers(flow: Flow, half: HalfType) -> list[Step]:
    """Only those of the main graph, whose inputs can be fed and whose values can be returned."""

    def selects(step: Step) -> bool:
        if step.op in _THRESHOLDS:
            logic = flow.downstream(step.outputs, lambda later, read: later.op in _LOGIC and read in later.data)
            flags = [step.key, *(later.key for later in logic)]
            return any(reader.op in ("NonZero", "Compress") for flag in flags for reader in flow.readers.get(flag, ()))
        return step.op in _CHOOSERS and (step.op != "TopK" or walk.opset(flow.model) >= 11)

    return [
        step
        for step in flow.steps
        if step.inputs
        and flow.types.get(step.inputs[0]) in (types.FLOAT, half.tensor_type)
        and flow.home.get(step.key) is flow.model.graph
        and selects(step)
    ]


def _settings(node: NodeProto) -> tuple[str, list[bytes]]:
    return node.op_type, sorted(attribute.SerializeToString() for attribute in node.attribute)
