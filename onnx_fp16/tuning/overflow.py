"""Turns measured ranges into decisions: rescale a product where that is enough, else keep fp32."""

from __future__ import annotations

import math
from collections.abc import Mapping

from onnx_fp16.precision.flow import Step
from onnx_fp16.precision.operators import HALF_MAX, HALF_MIN_NORMAL, MOVES, PRODUCTS, SIZES
from onnx_fp16.precision.plan import Findings, Keep, Rescale
from onnx_fp16.precision.planner import Planner
from onnx_fp16.tuning.ranges import Range, singular_input

LIMIT = HALF_MAX / 4
"""Traffic is wider than samples, so a value within 4× of fp16's end counts as too large."""

_SPARE_BITS = 4


def findings_from_ranges(planner: Planner, ranges: Mapping[str, Range], may_rescale: bool) -> Findings:
    flow = planner.flow
    peaks = peaks_without_masks(planner, ranges)
    large = {name: peak for name, peak in peaks.items() if peak > LIMIT}
    # With every element subnormal, rounding costs over a thousandth of the norm.
    faint = {name: peak for name, peak in peaks.items() if 0 < peak < HALF_MIN_NORMAL}
    kept: dict[str, Keep] = {}
    rescaled: dict[str, Rescale] = {}
    for step in planner.steps:
        for side, ports in (("output", step.writes), ("input", step.reads)):
            values = [port.value for port in ports] if step.op not in SIZES else []
            if peak := max((large.get(name, 0) for name in values), default=0):
                reason = f"{side} reaches {peak:.1e}; fp16 ends at 65504"
                kept.setdefault(step.key, Keep("values too large", reason))
            elif (peak := max((faint.get(name, 0) for name in values), default=0)) and not _outweighed(step, peaks):
                reason = f"{side} stays below {peak:.1e}; fp16 loses digits below 6.1e-05"
                kept.setdefault(step.key, Keep("values too small", reason))
        if step.key in ranges and ranges[step.key].inner > LIMIT:
            reason = f"a sum or score inside it reaches {ranges[step.key].inner:.1e}; fp16 ends at 65504"
            kept.setdefault(step.key, Keep("values too large", reason))
        if may_rescale and step.key in kept and (rescale := _rescale(planner, step, peaks, kept[step.key].reason)):
            rescaled[step.key] = rescale
            del kept[step.key]
    for step in planner.steps:
        name = singular_input(step)
        if name in ranges and ranges[name].least < HALF_MIN_NORMAL / 16 and not _is_harmless_root(planner, step):
            keep = Keep("near zero", f"{step.op} gets values down to {ranges[name].least:.1e}; in fp16 3e-08 is zero")
            moves = flow.upstream([name], lambda earlier: earlier.op in MOVES)
            makers = [flow.producer.get(value) for value in (name, *(value for move in moves for value in move.data))]
            for needed in (step, *moves, *filter(None, makers)):
                kept.setdefault(needed.key, keep)
    return Findings(kept, rescaled)


def peaks_without_masks(planner: Planner, ranges: Mapping[str, Range]) -> dict[str, float]:
    """Of a value that holds a mask only the other sign counts, which is that of the real scores."""
    peaks = {name: found.peak for name, found in ranges.items()}
    for extreme in planner.extremes:
        for name in extreme.values.intersection(ranges) if extreme.stand_in or not extreme.peak else ():
            peaks[name] = max(min(ranges[name].high, -ranges[name].low), 0.0)
    return peaks


def _outweighed(step: Step, peaks: Mapping[str, float]) -> bool:
    """A faint term of a sum that is not faint costs nothing."""
    return step.op in ("Add", "Sub", "Sum", "Concat") and peaks.get(step.key, 0) >= HALF_MIN_NORMAL


def _is_harmless_root(planner: Planner, step: Step) -> bool:
    """The root of what fp16 flushes is below 2e-4, which matters only to a division or logarithm."""
    readers = planner.flow.readers.get(step.key, ())
    return step.op == "Sqrt" and all(singular_input(reader) != step.key for reader in readers)


def _rescale(planner: Planner, step: Step, peaks: Mapping[str, float], reason: str) -> Rescale | None:
    facts = planner.facts
    weights = [at for at, name in enumerate(step.inputs[:2]) if name in facts.weights]
    if step.op not in PRODUCTS or len(weights) != 1 or step.key in planner.allowed:
        return None
    (at,) = weights
    weight, input_peak, output_peak = step.inputs[at], peaks.get(step.inputs[1 - at], 0.0), peaks.get(step.key, 0.0)
    if not LIMIT < max(input_peak, output_peak) < 2.0**60 or peaks.get(weight, 0) > LIMIT:
        return None
    input_shift = _bits(input_peak) and _bits(input_peak) + _SPARE_BITS
    needed = _bits(output_peak / 2**input_shift)
    wanted = _bits(output_peak * 2**_SPARE_BITS / 2**input_shift)
    is_stored = weight in facts.stats and planner.flow.stored[weight].is_fixed
    # Below this the scaled weight would start to lose digits.
    room = (
        max(math.floor(math.log2(facts.stats[weight].rms / HALF_MIN_NORMAL)), 0)
        if is_stored and facts.stats[weight].rms
        else 0
    )
    weight_shift = min(wanted, room)
    input_shift += max((needed if is_stored else wanted) - weight_shift, 0)
    if input_peak / 2**input_shift < HALF_MIN_NORMAL * 2**_SPARE_BITS:
        return None
    return Rescale((input_shift, weight_shift) if at else (weight_shift, input_shift), at, reason)


def _bits(peak: float) -> int:
    """By how many bits a peak must be shifted to come under the limit."""
    return math.ceil(math.log2(peak / LIMIT)) if peak > LIMIT else 0
