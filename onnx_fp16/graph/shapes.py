"""Shapes as far as ONNX can infer them without running the model."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

import onnx
from onnx import ModelProto, TypeProto, ValueInfoProto

from onnx_fp16.graph import edit, walk
from onnx_fp16.graph.types import INFERENCE_ERRORS

Shape = tuple[int | str | None, ...]
"""Each axis is a size, a name, or unknown."""


def declared_shape(value: ValueInfoProto | TypeProto) -> Shape | None:
    tensor = (value.type if isinstance(value, ValueInfoProto) else value).tensor_type
    if not tensor.HasField("shape"):
        return None
    return tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    )


def infer_shapes(model: ModelProto, size_of_axis: Callable[[int, int], int] | None = None) -> dict[str, Shape]:
    """Shapes by value name. `size_of_axis(axis, rank)` fixes the dynamic axes of the inputs.

    Only the main graph's inputs are believed, since a runtime enforces no other declaration.
    """
    model = edit.copy(model)
    for graph in walk.graphs(model.graph):
        del graph.value_info[:]
        for value in (*graph.output, *(() if graph is model.graph else graph.input)):
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
    for value in model.graph.input:
        dims = value.type.tensor_type.shape.dim
        for axis, dim in enumerate(dims):
            if not dim.HasField("dim_value") or dim.dim_value < 0:
                dim.Clear()  # Nor does it enforce that axes of one name have one size.
                if size_of_axis:
                    dim.dim_value = size_of_axis(axis, len(dims))
    with suppress(*INFERENCE_ERRORS):  # The inputs and the stored tensors are still known.
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    shapes: dict[str, Shape] = {}
    for graph in walk.graphs(model.graph):
        for value in (*graph.input, *graph.value_info, *graph.output):
            if (shape := declared_shape(value)) is not None:
                shapes[value.name] = shape
        shapes.update({t.name: tuple(t.dims) for t in graph.initializer if t.name not in shapes})
    return shapes
