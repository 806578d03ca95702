"""Cuts a model down to some of its outputs."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import ModelProto

from onnx_fp16.config import matches
from onnx_fp16.errors import InputError, suggestion
from onnx_fp16.graph import edit, walk
from onnx_fp16.graph.passes.dead import prune


def keep_outputs(model: ModelProto, globs: Sequence[str]) -> list[str]:
    """Drop the outputs that no glob matches, and all that only they need. Returns the inputs that went with them."""
    graph = model.graph
    outputs = [value.name for value in graph.output]
    for glob in globs:
        if not any(matches(name, [glob]) for name in outputs):
            raise InputError(f"--keep-output {glob!r} matches no output.{suggestion(glob, outputs)}")
    prune(model)
    used_before = _used(model)
    edit.retain(graph.output, lambda value: matches(value.name, globs))
    prune(model)
    unused = used_before - _used(model)
    dropped = [value.name for value in graph.input if value.name in unused]
    edit.retain(graph.input, lambda value: value.name not in unused)
    prune(model)  # The defaults of those inputs.
    return dropped


def _used(model: ModelProto) -> set[str]:
    read = {name for node in walk.nodes(model.graph) for name in node.input}
    return read | {value.name for value in model.graph.output}
