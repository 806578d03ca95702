"""Values that fit the half type, but whose last digits carry the meaning. Samples show this only by luck."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.graph.operators import COMPARISONS, CONTROL, MOVES, ops
from onnx_fp16.graph.types import is_integer
from onnx_fp16.precision import masks
from onnx_fp16.precision.facts import Facts
from onnx_fp16.precision.plan import Keep
from onnx_fp16.storage import tensors

_CARRYING = (MOVES - CONTROL) | ops("Add Sub Sum Mul Div Neg Resize Clip Max Min Cast")
_TOTALLING = _CARRYING | ops("ReduceSum ReduceMean")
_PERIODIC = ops("Sin Cos Tan Mod")
_SAMPLING = ops("GridSample RoiAlign ms.GridSample")
_BINNING = {
    f"ai.onnx.ml.{op}" for op in ("Binarizer", "TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor")
}
_NARROW_INTEGERS = ("tensor(int8)", "tensor(uint8)", "tensor(int16)")  # Pixels and audio, which count nothing.


def large_beside_small(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    """From a running total, a count or a far offset, to where only its last digits matter.

    That is a difference from a neighbour, a periodic function, or a box: boxes that are shifted apart by class,
    for one, overlap by a few pixels at 600,000.
    """
    flow, half = facts.flow, facts.half
    origins = set(_large_values(facts))
    carriers = flow.downstream(origins, lambda step, value: step.op in _CARRYING and value in step.data)
    large = origins | {name for step in carriers for name in step.outputs}

    ends, values = [], []
    for step in flow.steps:
        if step.op == "NonMaxSuppression":
            values.append(step.inputs[0])
        elif _needs_last_digits(facts, step, large):
            ends.append(step)
    values += [name for step in ends for name in step.inputs]
    reason = f"the last digits of a large total or coordinate matter later; {half.stall_text}"
    for step in (*ends, *flow.upstream(values, set(carriers).__contains__)):
        yield step, Keep("large beside small", reason, exact=True)


def sampling_coordinates(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    """From the last layers to the operator that samples an image, and on through the sums that refine a coordinate.

    The error in pixels grows with the image, so small samples do not show it.
    """
    flow, half = facts.flow, facts.half
    samplers = [step for step in flow.steps if step.op in _SAMPLING]
    computing = flow.upstream(
        [step.inputs[1] for step in samplers], lambda step: step.op in _CARRYING and not facts.is_layer(step)
    )
    refined = [step.key for step in computing if step.op in ("Add", "Sub") and len(flow.computed(step)) == 2]
    refining = flow.downstream(refined, lambda step, _: step.op in ("Add", "Sub"))
    reason = (
        f"holds coordinates to sample at, which {half.label} rounds to whole pixels from {half.largest_count // 2} on"
    )
    return ((step, Keep("coordinates", reason)) for step in (*samplers, *computing, *refining))


def tables_of_offsets(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    """A small table of large numbers that are added to the last layer's result, such as each atom's own energy.

    What the model predicts is the small part, and beside the offsets no relative error shows that it is lost.
    """
    flow, half = facts.flow, facts.half
    for lookup in filter(facts.is_small_lookup, flow.steps):
        if not half.epsilon < _rounding_error(facts, lookup.inputs[0]) < math.inf:
            continue
        later = flow.downstream([lookup.key], lambda step, value: step.op in _TOTALLING and value in step.data)
        last = flow.upstream(flow.outputs, set(later).__contains__)
        made = {name for step in (lookup, *later) for name in step.outputs}
        added = (name for step in last if step.op in ("Add", "Sub", "Sum") for name in step.inputs if name not in made)
        if not flow.producer.keys().isdisjoint(added):
            reason = f"adds the offsets of {lookup.inputs[0]!r} to a smaller prediction; {half.stall_text}"
            yield from ((step, Keep("large beside small", reason, exact=True)) for step in (lookup, *last))


def _rounding_error(facts: Facts, name: str) -> float:
    if facts.is_too_big(name):
        return math.inf
    values = np.nan_to_num(tensors.to_array(facts.constants[name]), posinf=0, neginf=0)
    return float(np.abs(values - values.astype(facts.half.dtype).astype(np.float32)).max(initial=0))


def differences_of_inputs(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    """An input less its neighbour or a far constant, as for timestamps, prices and map coordinates."""
    flow = facts.flow
    reason = f"takes a difference of raw inputs, which may be far smaller than they are; {facts.half.stall_text}"

    def inputs_behind(value: str) -> set[str]:
        moves = flow.upstream([value], lambda step: step.op in MOVES - CONTROL)
        return {value, *(name for step in moves for name in step.data)} & flow.inputs

    for step in flow.steps:
        if step.op not in ("Add", "Sub") or not facts.is_plain_arithmetic(step):
            continue
        first, second = map(inputs_behind, step.inputs)
        has_far_constant = any(_is_far(facts, name) for name in step.inputs)
        if (step.op == "Sub" and first & second) or ((first or second) and has_far_constant):
            moves = flow.upstream(step.inputs, lambda earlier: earlier.op in MOVES - CONTROL)
            yield from ((each, Keep("large beside small", reason, exact=True)) for each in (step, *moves))


def compared_with_edges(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    """An input that is sorted into bins. Beside an edge, rounding either one puts it into the wrong bin."""
    flow = facts.flow
    reason = f"decides on which side of an edge an input lies, which an error of {facts.half.rounding_text} can change"
    for step in flow.steps:
        has_edges = any(
            name in facts.stats and 0 < facts.stats[name].peak <= facts.half.largest for name in step.inputs
        )
        if not (step.op in _BINNING or (step.op in COMPARISONS and has_edges)):
            continue
        values = flow.computed(step)
        if any(name in facts.activations or masks.holds_flags(facts, name) for name in values):
            continue
        before = flow.upstream(values, facts.is_plain_arithmetic)
        if any(
            name in flow.inputs and not masks.holds_flags(facts, name) for each in (step, *before) for name in each.data
        ):
            yield from ((each, Keep("compared with edges", reason, exact=True)) for each in (step, *before))


def _needs_last_digits(facts: Facts, step: Step, large: set[str]) -> bool:
    if step.op != "Sub":
        return step.op in _PERIODIC and step.inputs[0] in large
    # Taking a constant off an activation loses as much on every input, so the samples show it.
    shows_on_samples = step.key in facts.activations and len(facts.flow.computed(step)) < 2
    return large.issuperset(step.inputs) and step.inputs[0] != step.inputs[1] and not shows_on_samples


def _large_values(facts: Facts) -> Iterator[str]:
    flow = facts.flow
    for step in flow.steps:
        if (step.op in ("CumSum", "Range") and step.writes) or (
            step.op == "Cast"
            and step.writes
            and _counts(flow, step.inputs[0])
            and not masks.holds_flags(facts, step.key)
        ):
            yield step.key
        elif step.op in ("Add", "Sub"):
            yield from (name for name in step.inputs if _is_far(facts, name))


def _counts(flow: Flow, value: str) -> bool:
    return is_integer(flow.types.get(value)) and flow.types[value] not in _NARROW_INTEGERS


def _is_far(facts: Facts, name: str) -> bool:
    """Whether it is a constant beside which the half type's steps are a quarter or more. A mask is no such thing."""
    stats = facts.stats.get(name)
    if stats is None or stats.rms < facts.half.largest_count / 8 or stats.peak > facts.half.largest:
        return False
    return not masks.is_stored_mask(facts, name)
