"""Decides how each fp32 tensor is stored, given the precision of the steps that read it."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.graph.flow import Port, Step
from onnx_fp16.graph.operators import SIZES
from onnx_fp16.graph.types import FLOAT
from onnx_fp16.precision.facts import Facts
from onnx_fp16.precision.plan import Keep
from onnx_fp16.storage.stats import MASK_MAGNITUDE

_LARGEST_SPLIT_MATRIX = 2**16  # Elements.


def is_strict(config: OptimizationConfig) -> bool:
    """Whether every weight must be stored in the half type."""
    return config.float_weights not in (None, "float32")


def half_tensors(
    facts: Facts,
    config: OptimizationConfig,
    kept: Mapping[str, Keep],
    saturated: Collection[str],
    half_io: Collection[str],
    blocked: Collection[str],
) -> dict[str, int]:
    """The tensors to store in the half type, each with its shift."""
    flow, strict = facts.flow, is_strict(config)
    prefers_half = strict or (config.fp16 and config.float_weights is None)

    def shift_of(name: str) -> int | None:
        """None if the tensor stays in fp32."""
        stored = flow.stored[name]
        if stored.overridable:  # It has the type of the input that it is the default of.
            return 0 if name in half_io else None

        uses = [(step, port) for step in flow.readers.get(name, ()) for port in step.reads if port.value == name]
        fp32_uses = [
            (step, port)
            for step, port in uses
            if step.op not in SIZES and (step.key in kept or port not in facts.flexible)
        ]
        fits = name in saturated or not facts.is_too_big(name)
        is_pinned = name in blocked or (name in flow.outputs and name not in half_io)

        if stored.size <= 1:  # This is no weight, so it follows its readers.
            return 0 if uses and fits and not fp32_uses and not is_pinned else None
        if strict and not any(_is_defined_as_fp32(facts, step, port) for step, port in uses):
            if fits and not (fp32_uses and facts.is_too_small(name)):
                return 0
            return _shift_into_range(facts, name) if stored.is_fixed else None
        is_needed_exactly = any(port not in facts.flexible or kept[step.key].exact for step, port in fp32_uses)
        return 0 if prefers_half and fits and not is_pinned and not is_needed_exactly else None

    found = {}
    for name in flow.stored:
        if flow.types.get(name) == FLOAT and (shift := shift_of(name)) is not None:
            found[name] = shift
    return found


def splittable(facts: Facts, readers: Collection[Step]) -> set[str]:
    """The tensors of these steps that may be stored in parts. Parts take more room than fp32, so no big layer's may."""
    flow, found = facts.flow, set()
    for step in readers:
        for port in step.reads:
            stored = flow.stored.get(port.value)
            if not stored or not stored.is_fixed or stored.size <= 1 or port.value in flow.outputs:
                continue
            is_affordable = port.value not in facts.weights or stored.size <= _LARGEST_SPLIT_MATRIX
            if is_affordable and not _is_defined_as_fp32(facts, step, port):
                found.add(port.value)
    return found


def _is_defined_as_fp32(facts: Facts, step: Step, port: Port) -> bool:
    if step.signature is None or port.info:
        return False
    return facts.half.tensor_type not in step.signature.input(port.position).types


def _shift_into_range(facts: Facts, name: str) -> int | None:
    """The shift that puts the tensor's largest element just below half of the type's largest value.

    None where masks and ordinary values are mixed, since no shift holds both.
    """
    stats = facts.stats[name]
    if stats.peak >= MASK_MAGNITUDE and 0 < stats.ordinary_peak < stats.peak / 2**24:
        return None
    (_, exponent), (_, largest_exponent) = math.frexp(stats.peak), math.frexp(facts.half.largest)
    return max(exponent - (largest_exponent - 1), -126)  # Its factor, 2**shift, must be a normal fp32 number.
