"""Decides how each fp32 tensor is stored, given the precision of the steps that read it."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.graph.types import FLOAT, HALF
from onnx_fp16.precision.facts import Facts
from onnx_fp16.precision.flow import Port, Step
from onnx_fp16.precision.operators import SIZES
from onnx_fp16.precision.plan import Keep
from onnx_fp16.storage.stats import MASK_MAGNITUDE

_SHIFTED_EXPONENT = 15  # The largest element lands just below 2**15.


def half_tensors(
    facts: Facts,
    config: OptimizationConfig,
    kept: Mapping[str, Keep],
    saturated: Collection[str],
    half_io: Collection[str],
    blocked: Collection[str],
) -> dict[str, int]:
    """The tensors to store in fp16, each with its shift."""
    flow = facts.flow
    strict = config.weights_precision == "float16"
    wanted = strict or (config.fp16 and config.weights_precision is None)
    found = {}
    for name, stored in flow.stored.items():
        if flow.types.get(name) != FLOAT:
            continue
        if stored.overridable:
            if name in half_io:
                found[name] = 0
            continue
        uses = [(step, port) for step in flow.readers.get(name, ()) for port in step.reads if port.value == name]
        wide = [(step, port) for step, port in uses if step.key in kept or not port.flexible]
        wide = [(step, port) for step, port in wide if step.op not in SIZES]
        returned = name in flow.outputs and name not in half_io
        needed_exactly = any(not port.flexible or kept[step.key].exact for step, port in wide)
        fits = name in saturated or not facts.is_too_big(name)
        if stored.size <= 1:  # No weight: it follows its readers.
            if uses and fits and not (wide or returned or name in blocked):
                found[name] = 0
        elif strict and not any(_is_defined_as_fp32(step, port) for step, port in uses):
            if fits and not (wide and facts.is_too_small(name)):
                found[name] = 0
            elif (
                stored.is_fixed
                and (shift := _shift(facts.stats[name].peak, facts.stats[name].ordinary_peak)) is not None
            ):
                found[name] = shift
        elif wanted and fits and not (returned or needed_exactly or name in blocked):
            found[name] = 0
    return found


def _is_defined_as_fp32(step: Step, port: Port) -> bool:
    return bool(step.signature and not port.info and HALF not in step.signature.input(port.position).types)


def _shift(peak: float, ordinary_peak: float) -> int | None:
    """None where masks and ordinary values are mixed, since no shift holds both."""
    if peak >= MASK_MAGNITUDE and 0 < ordinary_peak < peak / 2**24:
        return None
    return max(math.frexp(peak)[1] - _SHIFTED_EXPONENT, -126)
