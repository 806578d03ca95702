"""Whether a candidate returns what callers of the reference expect, before any value is compared."""

from __future__ import annotations

import re

from onnx import ModelProto

from onnx_fp16.graph import types


def interface_fault(reference: ModelProto, candidate: ModelProto) -> str | None:
    """The first difference that would break a caller. Precisions may differ, and more outputs may follow the last."""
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
