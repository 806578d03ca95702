"""Turns measured ranges into decisions: rescale a product where that is enough, and else keep the step in fp32."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.graph.operators import LINEAR_INPUTS, MOVES, SIZES
from onnx_fp16.precision.facts import Facts
from onnx_fp16.precision.plan import Findings, Keep, Rescale
from onnx_fp16.precision.planner import Planner
from onnx_fp16.targets import HalfType
from onnx_fp16.tuning.ranges import Range, singular_input

HEADROOM = 4
"""Traffic is wider than samples, so a value within this factor of the type's largest counts as too large."""

_SPARE_BITS = 4  # A rescaled product gets this much more room than it needs, since that costs nothing.
_LARGEST_RESCALED = 2.0**60


def findings_from_ranges(planner: Planner, ranges: Mapping[str, Range], may_rescale: bool) -> Findings:
    peaks = peaks_without_masks(planner, ranges)
    kept: dict[str, Keep] = {}
    rescaled: dict[str, Rescale] = {}
    for step in planner.steps:
        keep = _out_of_range(step, peaks, ranges, planner.facts.half)
        if keep is None:
            continue
        if may_rescale and (rescale := _rescale(planner, step, peaks, keep.reason)):
            rescaled[step.key] = rescale
        else:
            kept[step.key] = keep
    for step, keep in _near_zero(planner, ranges):
        kept.setdefault(step.key, keep)
    return Findings(kept, rescaled)


def peaks_without_masks(planner: Planner, ranges: Mapping[str, Range]) -> dict[str, float]:
    """Of a value that holds a mask only the other sign counts, which is that of the real scores."""
    peaks = {name: found.peak for name, found in ranges.items()}
    for extreme in planner.extremes:
        if extreme.stand_in or not extreme.peak:
            for name in extreme.values.intersection(ranges):
                peaks[name] = max(min(ranges[name].high, -ranges[name].low), 0.0)
    for step in planner.steps:
        if step.op in ("Tanh", "Erf", "Sigmoid"):
            peaks |= dict.fromkeys(_saturating_cube(planner.flow, step), 0.0)
    return peaks


def _saturating_cube(flow: Flow, squash: Step) -> list[str]:
    """The values of `c * (x + d * x³)` in a Gelu. Where they overflow, the result has long been saturated."""
    path = flow.upstream(
        squash.inputs,
        lambda step: (
            len(flow.readers[step.key]) == 1 and step.key not in flow.outputs and step.op in ("Add", "Mul", "Pow")
        ),
    )
    cubes = [step for step in path if step.op == "Pow" and flow.scalar(step.inputs[1]) == 3]
    if len(cubes) != 1:
        return []
    chain = [cubes[0], *flow.downstream([cubes[0].key], lambda step, _: step in path)]
    made = {cubes[0].inputs[0], *(step.key for step in chain)}
    for step in chain[1:]:
        others = [name for name in step.inputs if name not in made]
        is_safe = (
            not others
            if step.op == "Add"
            else step.op == "Mul" and len(others) == 1 and (flow.scalar(others[0]) or 0) > 0.01
        )
        if not is_safe:
            return []
    return [step.key for step in chain]


def _out_of_range(step: Step, peaks: Mapping[str, float], ranges: Mapping[str, Range], half: HalfType) -> Keep | None:
    """Why the half type cannot hold what the step reads, writes or holds inside. None if it can."""
    if step.op in SIZES:
        return None
    limit = half.largest / HEADROOM
    for side, ports in (("output", step.writes), ("input", step.reads)):
        found = [peaks.get(port.value, 0.0) for port in ports]
        if large := [peak for peak in found if peak > limit]:
            return Keep("values too large", _too_large(side, max(large), half))
        # With every element subnormal, rounding costs over a thousandth of the norm.
        faint = [peak for peak in found if 0 < peak < half.smallest_normal]
        if faint and not _is_outweighed(step, peaks, half):
            return Keep("values too small", f"{side} stays below {max(faint):.1e}; {half.underflow_text}")
    if step.key in ranges and ranges[step.key].inner > limit:
        return Keep("values too large", _too_large("a sum or score inside it", ranges[step.key].inner, half))
    return None


def _too_large(what: str, peak: float, half: HalfType) -> str:
    if peak > half.largest:
        return f"{what} reaches {peak:.1e}; {half.overflow_text}"
    return f"{what} reaches {peak:.1e}, within {HEADROOM}× of {half.label}'s limit"


def _is_outweighed(step: Step, peaks: Mapping[str, float], half: HalfType) -> bool:
    """A faint term of a sum that is not faint costs nothing."""
    return step.op in ("Add", "Sub", "Sum", "Concat") and peaks.get(step.key, 0) >= half.smallest_normal


def _near_zero(planner: Planner, ranges: Mapping[str, Range]) -> Iterator[tuple[Step, Keep]]:
    """Divisions, roots and logarithms of values that nearly round to zero, with the steps that make those values."""
    flow, half = planner.flow, planner.facts.half
    for step in planner.steps:
        name = singular_input(step)
        if name not in ranges or not ranges[name].least < half.smallest_normal / 16 or _is_harmless_root(planner, step):
            continue
        least = ranges[name].least
        keep = Keep(
            "near zero", f"{step.op} gets values down to {least:.1e}; in {half.label} {half.largest_zero:.0e} is zero"
        )
        moves = flow.upstream([name], lambda earlier: earlier.op in MOVES)
        moved = [name, *(value for move in moves for value in move.data)]
        makers = [flow.producer[value] for value in moved if value in flow.producer]
        for needed in (step, *moves, *makers):
            yield needed, keep


def _is_harmless_root(planner: Planner, step: Step) -> bool:
    """The root of what rounds to zero is tiny too, which matters only to a division or logarithm."""
    readers = planner.flow.readers.get(step.key, ())
    return step.op == "Sqrt" and all(singular_input(reader) != step.key for reader in readers)


def _rescale(planner: Planner, step: Step, peaks: Mapping[str, float], reason: str) -> Rescale | None:
    """The powers of two that bring a product with a weight into range. None if there are none."""
    facts, half = planner.facts, planner.facts.half
    limit = half.largest / HEADROOM
    positions = linear_positions(facts, step)
    if positions is None or step.key in planner.allowed:
        return None
    weight = step.inputs[positions[1]]
    input_peak, output_peak = peaks.get(step.inputs[positions[0]], 0.0), peaks.get(step.key, 0.0)
    if not limit < max(input_peak, output_peak) < _LARGEST_RESCALED or peaks.get(weight, 0) > limit:
        return None

    # First bring the input into range, which shrinks the output too.
    input_shift = 0
    if input_peak > limit:
        input_shift = bits_over(input_peak, limit) + _SPARE_BITS
    needed = bits_over(output_peak / 2**input_shift, limit)
    wanted = bits_over(output_peak * 2**_SPARE_BITS / 2**input_shift, limit)

    # Shifting the weight costs nothing at run time, so it takes as much of the rest as it can without losing digits.
    weight_shift = 0
    if weight in facts.stats and planner.flow.stored[weight].is_fixed:
        rms = facts.stats[weight].rms
        room = max(math.floor(math.log2(rms / half.smallest_normal)), 0) if rms else 0
        weight_shift = min(wanted, room)
        input_shift += max(needed - weight_shift, 0)
    else:
        input_shift += wanted

    if input_peak / 2**input_shift < half.smallest_normal * 2**_SPARE_BITS:
        return None  # The input would lose its digits.
    return Rescale(positions, input_shift, weight_shift, reason)


def linear_positions(facts: Facts, step: Step) -> tuple[int, int, int] | None:
    """Where a product reads its computed input, its weight and its bias. None for any other step."""
    if step.op not in LINEAR_INPUTS:
        return None
    first, second, bias = LINEAR_INPUTS[step.op]
    is_weight = [
        name in facts.weights or name in facts.flow.stored for name in (step.inputs[first], step.inputs[second])
    ]
    if is_weight == [False, True]:
        return first, second, bias
    return (second, first, bias) if is_weight == [True, False] else None


def bits_over(peak: float, limit: float) -> int:
    """By how many bits a peak must be shifted to come under the limit."""
    return math.ceil(math.log2(peak / limit)) if peak > limit else 0
