"""Floats that count or measure something. A half type holds few whole numbers, and few digits of a large one."""

from __future__ import annotations

from collections.abc import Iterator

from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.graph.operators import COMPARISONS, MATRIX, MOVES, ROUNDINGS, SIZES, ops
from onnx_fp16.graph.types import is_integer
from onnx_fp16.precision.facts import Facts
from onnx_fp16.precision.plan import Keep

_COUNTERS = SIZES | ops("Range NonZero ArgMax ArgMin TopK")
_GEOMETRY = {"Resize": (1, 2), "Upsample": (1,), "Range": (0, 1, 2), "OneHot": (0, 1)}
_TO_AN_ANGLE = MOVES | ops("Add Sub Mul Div Mod Resize Cast Sin Cos")
_LENGTHS = {"Range": 1, "ConstantOfShape": 0, "Expand": 1, "Tile": 1}


def shape_arithmetic(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    """From a size or an index on, until an activation comes in."""
    flow = facts.flow
    counts = {
        step.outputs[-1] for step in flow.steps if step.op in _COUNTERS and is_integer(flow.types.get(step.outputs[-1]))
    }
    counts |= {step.key for step in flow.steps if step.op == "Range"}
    reason = f"computes with sizes or indices; {facts.half.label} counts only to {facts.half.largest_count}"
    keep = Keep("shape arithmetic", reason, exact=True, all_digits=True)
    for step in flow.steps:
        on_counts = any(name in counts for name in step.data) and counts.issuperset(flow.computed(step))
        if on_counts and not facts.is_layer(step):
            yield step, keep
            if step.op not in COMPARISONS:
                counts.update(step.outputs)


def rounded_values(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    """Back from where a float becomes a whole number or a size, as far as the last matrix product."""
    flow = facts.flow
    sinks = [step for step in flow.steps if _rounds(facts, step)]
    values = [name for step in sinks for name in step.inputs]
    for step in flow.steps:
        values += [port.value for port in step.reads if port.position in _GEOMETRY.get(step.op, ())]
    before = flow.upstream(
        values, lambda step: bool(step.writes) and step.op not in MATRIX and not facts.is_layer(step)
    )
    reason = (
        f"its result becomes a whole number or a size, which an error of {facts.half.rounding_text} can change by one"
    )
    return ((step, Keep("rounded later", reason, exact=True, all_digits=True)) for step in sinks + before)


def positions(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    flow = facts.flow
    waves = [step.key for step in flow.steps if step.op in ("Sin", "Cos") and step.key not in facts.activations]
    # Just below half of the largest count, neighbouring values are 0.5 apart.
    angle = float(f"{facts.half.largest_count / 2:.1g}")
    reason = f"near {angle:.0f} an {facts.half.label} angle is off by a quarter radian"
    keep = Keep("position into Sin or Cos", reason, exact=True, all_digits=True)
    return ((step, keep) for step in flow.upstream(waves, lambda step: bool(step.writes)))


def output_lengths(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    """All that predicts a length, as speech synthesis does, where that is the lesser part of the model.

    One duration that rounds the other way shifts the whole output, and samples show that only by luck.
    """
    flow = facts.flow
    lengths = [step.inputs[_LENGTHS[step.op]] for step in flow.steps if step.op in _LENGTHS]
    arithmetic = flow.upstream(lengths, lambda step: step.op not in MATRIX | COMPARISONS | {"NonZero", "TopK"})
    predicted = [step.key for step in arithmetic if _rounds(facts, step) and step.key in facts.activations]
    reason = "feeds a length that is rounded; off by one, it shifts the output"
    keep = Keep("decides a length", reason, exact=True, all_digits=True)
    return ((step, keep) for step in _predictor_if_small(flow, predicted))


def phases(facts: Facts) -> Iterator[tuple[Step, Keep]]:
    """All that predicts the pitch of an oscillator, as in a vocoder, where that is the lesser part of the model."""
    flow = facts.flow
    totals = [step.key for step in flow.steps if step.op == "CumSum" and step.writes and step.key in facts.activations]
    totals = [name for name in totals if _becomes_an_angle(flow, name)]
    reason = (
        f"feeds a frequency that is summed into a phase, where an error of {facts.half.rounding_text} keeps growing"
    )
    return (
        (step, Keep("decides a phase", reason, exact=True, all_digits=True))
        for step in _predictor_if_small(flow, totals)
    )


def _becomes_an_angle(flow: Flow, total: str) -> bool:
    later = flow.downstream([total], lambda step, value: value in step.data and step.op in _TO_AN_ANGLE)
    return any(step.op in ("Sin", "Cos") for step in later)


def _predictor_if_small(flow: Flow, values: list[str]) -> list[Step]:
    """All steps that the values come from, unless those hold over half of the weights."""
    predictor = flow.upstream(values, lambda step: True, lambda step: [] if step.op in SIZES else step.inputs)
    own = {name for step in predictor for name in step.inputs if name in flow.stored}
    is_small = 2 * sum(flow.stored[name].size for name in own) <= sum(stored.size for stored in flow.stored.values())
    return predictor if is_small else []


def _rounds(facts: Facts, step: Step) -> bool:
    truncates = step.op == "Cast" and is_integer(facts.flow.types.get(step.key))
    return bool(step.reads) and (truncates or step.op in ROUNDINGS)
