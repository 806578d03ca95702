"""Lets the readers of a step that changes nothing read its input. Exporters leave many, and each costs a GPU call."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from onnx import NodeProto

from onnx_fp16.graph import walk
from onnx_fp16.graph.passes import Context
from onnx_fp16.graph.passes.identities import bypass
from onnx_fp16.graph.stored import Stored, stored_tensors

_NEUTRAL = {"Mul": 1, "Div": 1, "Add": 0, "Sub": 0, "And": True, "Or": False}
_TO_THE_END = np.iinfo(np.int64).max


def bypass_idle_steps(context: Context) -> int:
    stored = stored_tensors(context.model)
    return bypass(context, lambda node: _unchanged_input(node, stored))


def _unchanged_input(node: NodeProto, stored: Mapping[str, Stored]) -> str:
    """The input that the node returns as it is. Empty if there is none."""
    op = walk.op(node)
    if op != "Slice" and op not in _NEUTRAL:
        return ""
    values = [stored[name].small_value() if name in stored else None for name in node.input]
    if op == "Slice":
        bounds = {at: value for at, value in enumerate(values) if node.input[at]}
        wanted = {1: 0, 2: _TO_THE_END, 4: 1}  # The starts, the ends and the steps.
        is_whole = 2 in bounds and all(np.all(bounds.get(at, number) == number) for at, number in wanted.items())
        return node.input[0] if is_whole else ""
    for at in (1,) if op in ("Div", "Sub") else (0, 1):
        value = values[at]
        if value is None or value.ndim or value != _NEUTRAL[op]:
            continue
        if op in ("Mul", "Div") or value.dtype.kind in "iub":  # Adding a float zero changes the sign of -0.
            return node.input[1 - at]
    return ""
