"""Lets an exported graph refer to the weights in a checkpoint's own files."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from onnx_fp16.storage import tensors
from onnx_fp16.storage.tensors import Borrowed

_SOURCE = "onnx_fp16.source"
_SMALLEST_EXTERNAL = 1024


def mark_borrowed(graph: ir.Graph, sources: Mapping[str, Borrowed]) -> None:
    for name, weight in graph.initializers.items():
        if name in sources:
            weight.meta[_SOURCE] = sources[name]


def source_of(weight: ir.Value) -> Borrowed | None:
    return weight.meta.get(_SOURCE)


def mark_transposed(weight: ir.Value) -> None:
    if source := source_of(weight):
        weight.meta[_SOURCE] = source._replace(is_transposed=not source.is_transposed)


def hide_borrowed(graph: ir.Graph) -> None:
    """Give each such weight a few bytes that only tell it from the others, so that no pass reads it."""
    for weight in graph.initializers.values():
        if source := source_of(weight):
            weight.const_value = ir.tensor(np.frombuffer(repr(source).encode()[-512:], np.uint8), name=weight.name)


def save(model: ir.Model, path: Path) -> None:
    borrowed = {name: weight for name, weight in model.graph.initializers.items() if source_of(weight)}
    ir.save(model, path, external_data=f"{path.name}_data", size_threshold_bytes=_SMALLEST_EXTERNAL)
    if not borrowed:
        return
    outline = onnx.load(path, load_external_data=False)
    for tensor in outline.graph.initializer:
        if (weight := borrowed.get(tensor.name)) and (source := source_of(weight)) and weight.shape:
            tensor.data_type, tensor.dims[:] = onnx.TensorProto.FLOAT, weight.shape.numpy()
            tensors.borrow(tensor, source)
    path.write_bytes(outline.SerializeToString())
