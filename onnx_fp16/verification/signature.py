"""Whether a candidate takes and returns what callers of the reference expect, before any value is compared."""

from __future__ import annotations

import re

from onnx import ModelProto

from onnx_fp16.errors import warn
from onnx_fp16.graph import types
from onnx_fp16.graph.io import feedable_inputs, required_inputs
from onnx_fp16.graph.shapes import declared_shape


def interface_fault(reference: ModelProto, candidate: ModelProto) -> str | None:
    """The first difference that would break a caller. Precisions may differ, and more outputs may follow the last."""
    return _input_fault(reference, candidate) or _output_fault(reference, candidate)


def _input_fault(reference: ModelProto, candidate: ModelProto) -> str | None:
    """The candidate must take every feed that the reference takes, and not only the samples."""
    ours, theirs = ({value.name: value for value in feedable_inputs(model)} for model in (reference, candidate))
    if missing := ours.keys() - theirs.keys():
        return f"The fp16 model lacks the input {min(missing)!r}."
    needed, wanted = ([value.name for value in required_inputs(model)] for model in (candidate, reference))
    if more := set(needed) - set(wanted):
        return f"The fp16 model needs the input {min(more)!r}, which the fp32 model does not."
    if needed != wanted and len(needed) == len(wanted):
        warn("The fp16 model has its inputs in another order, which breaks callers who give them by position.")
    for name, value in ours.items():
        own, other = declared_shape(value), declared_shape(theirs[name])
        if other is None:
            continue
        if own is None or len(own) != len(other):
            return f"The fp16 model takes {name!r} only with {len(other)} axes, unlike the fp32 model."
        for axis, (size, fixed) in enumerate(zip(own, other, strict=True)):
            if isinstance(fixed, int) and size != fixed:
                taken = size if isinstance(size, int) else "any size"
                return (
                    f"The fp16 model has axis {axis} of {name!r} fixed at {fixed}, where the fp32 model takes {taken}."
                )
    return None


def _output_fault(reference: ModelProto, candidate: ModelProto) -> str | None:
    ours, theirs = ({value.name: value for value in model.graph.output} for model in (reference, candidate))
    if missing := ours.keys() - theirs.keys():
        return f"The fp16 model lacks the output {min(missing)!r}."
    for position, (wanted, given) in enumerate(zip(reference.graph.output, candidate.graph.output, strict=False)):
        if wanted.name != given.name:
            return (
                f"The fp16 model has its outputs in another order: output {position} is {given.name!r}, not "
                f"{wanted.name!r}. Callers who take them by position would get the wrong one."
            )
        wanted_type, given_type = types.spell(wanted.type), types.spell(given.type)
        if wanted_type and given_type and _kind(wanted_type) != _kind(given_type):
            return f"The fp16 model's output {given.name!r} is a {given_type}, not a {wanted_type}."
    return None


def _kind(spelled: str) -> str:
    """The type without the width of its numbers."""
    return re.sub(r"u?int\d+", "int", re.sub(r"b?float\w*|double", "float", spelled))
