"""Shapes as far as ONNX can infer them without running the model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TypeProto, ValueInfoProto, helper

from onnx_fp16.graph import edit, walk
from onnx_fp16.graph.stored import Stored, stored_tensors
from onnx_fp16.graph.types import INFERENCE_ERRORS, element_type, infer_types

_OPAQUE = "opaque"  # A domain that inference knows nothing of.

Shape = tuple[int | str | None, ...]
"""Each axis is a size, a name, or unknown."""

_USUAL_RANK, _LONGEST_VECTOR = 4, 100_000
_PASSING_SIZES = ("Add", "Cast", "Gather", "Identity", "Mul", "Reshape", "Slice", "Squeeze", "Sub", "Unsqueeze")


def declared_shape(value: ValueInfoProto | TypeProto) -> Shape | None:
    tensor = (value.type if isinstance(value, ValueInfoProto) else value).tensor_type
    if not tensor.HasField("shape"):
        return None
    return tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    )


def certain_shapes(model: ModelProto) -> dict[str, Shape]:
    """Shapes by value name, with only the sizes that a runtime computes too, whatever callers feed."""
    stored, spelled = stored_tensors(model), infer_types(model)
    model = _without_declared_shapes(model, None)
    edit.retain(model.graph.initializer, lambda tensor: not stored[tensor.name].overridable)
    model.opset_import.append(helper.make_opsetid(_OPAQUE, 1))
    for graph in walk.graphs(model.graph):
        for node in graph.node:
            if may_be_inferred_wrongly(node, stored):
                node.domain = _OPAQUE
                for name in node.output:
                    if spelled.get(name, "").startswith("tensor"):  # Inference goes on only from a known type.
                        graph.value_info.append(helper.make_tensor_value_info(name, element_type(spelled[name]), None))
    return _inferred(model)


def likely_shapes(model: ModelProto, size_of_axis: Callable[[str, int], int]) -> dict[str, Shape]:
    """Shapes for an estimate. `size_of_axis(input, axis)` fixes the dynamic axes of the inputs."""
    return _inferred(_without_declared_shapes(model, size_of_axis))


def may_be_inferred_wrongly(node: NodeProto, stored: Mapping[str, Stored]) -> bool:
    """Whether ONNX's inference and a runtime may disagree about the sizes of the node's outputs."""

    def constant(position: int) -> np.ndarray | None:
        name = walk.input_at(node, position)
        return stored[name].small_value() if name in stored else None

    op = walk.op(node)
    if op in ("Resize", "Upsample"):
        if walk.input_at(node, 3):
            return walk.attribute(node, "keep_aspect_ratio_policy", b"stretch") != b"stretch"
        scales = walk.attribute(node, "scales", constant(min(len(node.input) - 1, 2)))
        is_cropped = walk.attribute(node, "coordinate_transformation_mode") == b"tf_crop_and_resize"
        # One multiplies in fp32 and the other in fp64, so 640 × 0.35 is 224 or 223. Short fractions are exact in both.
        return scales is None or is_cropped or bool((np.asarray(scales) * 16 % 1).any())
    if op in ("MaxPool", "AveragePool", "LpPool"):
        is_padded_automatically = walk.attribute(node, "auto_pad", b"NOTSET") != b"NOTSET"
        return bool(walk.attribute(node, "ceil_mode")) or is_padded_automatically
    if op == "ConvTranspose":
        return walk.attribute(node, "auto_pad", b"NOTSET") != b"NOTSET" or bool(walk.attribute(node, "output_shape"))
    if op == "Range":
        return any(bound is not None and bound.dtype.kind == "f" for bound in map(constant, range(3)))
    if op == "Slice":
        steps = constant(4)
        return steps is not None and bool((steps < 0).any())
    return op in ("STFT", "DFT", "MaxUnpool", "MaxRoiPool")


def _without_declared_shapes(model: ModelProto, size_of_axis: Callable[[str, int], int] | None) -> ModelProto:
    """Only the fixed axes of the main graph's inputs are believed, since a runtime enforces no other declaration."""
    model = edit.copy(model)
    for graph in walk.graphs(model.graph):
        del graph.value_info[:]
        for value in (*graph.output, *(() if graph is model.graph else graph.input)):
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
    for value in model.graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if not dim.HasField("dim_value") or dim.dim_value < 0:
                dim.Clear()  # Nor does it enforce that axes of one name have one size.
                if size_of_axis:
                    dim.dim_value = size_of_axis(value.name, axis)
    return model


def _inferred(model: ModelProto) -> dict[str, Shape]:
    with suppress(*INFERENCE_ERRORS):  # The inputs and the stored tensors are still known.
        model = onnx.shape_inference.infer_shapes(model, data_prop=_has_short_vectors(model))
    shapes: dict[str, Shape] = {}
    for graph in walk.graphs(model.graph):
        for value in (*graph.input, *graph.value_info, *graph.output):
            if (shape := declared_shape(value)) is not None:
                shapes[value.name] = shape
        shapes.update({t.name: tuple(t.dims) for t in graph.initializer if t.name not in shapes})
    return shapes


def _has_short_vectors(model: ModelProto) -> bool:
    """ONNX follows each element of a vector of sizes, and a few dozen Concats can double one until memory is full."""
    lengths: dict[str, int] = {}  # Upper bounds, for the values that are put together from sizes.
    for node in walk.nodes(model.graph):
        known = [lengths.get(name, 1) for name in node.input]
        if node.op_type == "Shape":
            lengths[node.output[0]] = _USUAL_RANK
        elif node.op_type == "Concat":
            lengths[node.output[0]] = sum(known)
            if lengths[node.output[0]] > _LONGEST_VECTOR and any(name in lengths for name in node.input):
                return False
        elif node.op_type in _PASSING_SIZES and known and max(known) > 1:
            lengths.update(dict.fromkeys(node.output, max(known)))
    return True
