"""Cuts a model down to some of its outputs."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import ModelProto

from onnx_fp16.config import matches, unmatched
from onnx_fp16.errors import InputError
from onnx_fp16.graph import edit
from onnx_fp16.graph.passes.dead import prune


def keep_outputs(model: ModelProto, globs: Sequence[str]) -> list[str]:
    """Drop the outputs that no glob matches, and all that only they need. Returns the inputs that went with them."""
    graph = model.graph
    if problems := unmatched("--keep-output", globs, "output", [value.name for value in graph.output]):
        raise InputError(problems[0])
    prune(model)
    used_before = set(edit.use_counts(graph))
    edit.retain(graph.output, lambda value: matches(value.name, globs))
    prune(model)
    unused = used_before - edit.use_counts(graph).keys()
    dropped = [value.name for value in graph.input if value.name in unused]
    edit.retain(graph.input, lambda value: value.name not in unused)
    prune(model)  # The defaults of those inputs.
    return dropped
