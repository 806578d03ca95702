"""Raises a model to a later opset."""

from __future__ import annotations

import numpy as np
import onnx.defs
from onnx import ModelProto, NodeProto, helper, version_converter

from onnx_fp16.errors import InputError
from onnx_fp16.graph import edit, walk

_GROUP_NORM_BY_CHANNEL = 21


def raised(model: ModelProto, opset: int) -> ModelProto:
    """A copy at `opset`, or the model itself if it is there already. Big tensors stay references to their files."""
    current = walk.opset(model)
    if current in (0, opset):
        return model
    if opset < current:
        raise InputError(f"--opset {opset} is below the model's own, {current}. An opset can only be raised.")
    if opset > onnx.defs.onnx_opset_version():
        raise InputError(f"--opset {opset} is beyond the last that onnx knows, {onnx.defs.onnx_opset_version()}.")
    try:
        result = version_converter.convert_version(_as_the_converter_needs_it(model), opset)
    except Exception as error:  # The converter's C++ errors share no narrower base.
        cause = str(error).rpartition("failed:")[2].strip().rstrip(".")
        raise InputError(f"onnx cannot raise the model from opset {current} to {opset}: {cause}.") from None
    result.ir_version = max(result.ir_version, helper.find_min_ir_version_for([helper.make_opsetid("", opset)]))
    # The converter writes the shapes that it inferred into the interface.
    for values, own in ((result.graph.input, model.graph.input), (result.graph.output, model.graph.output)):
        declared = {value.name: value for value in own}
        for value in values:
            value.CopyFrom(declared.get(value.name, value))
    if current < _GROUP_NORM_BY_CHANNEL <= opset:
        _repeat_for_each_channel(result, model)
    return result


def _as_the_converter_needs_it(model: ModelProto) -> ModelProto:
    """It refuses a fill that a Pad does not use, and cannot replace a Softmax whose result a subgraph reads."""
    prepared = edit.copy(model)
    _, *bodies = walk.graphs(model.graph)
    read_in_bodies = {name for body in bodies for node in body.node for name in node.input}

    def prepare(build: edit.Builder, node: NodeProto) -> None:
        build.add(node)
        if walk.op(node) == "Pad" and walk.attribute(node, "mode", b"constant") != b"constant":
            edit.retain(node.attribute, lambda attribute: attribute.name != "value")
        elif walk.op(node) in ("Softmax", "LogSoftmax", "Hardmax") and node.output[0] in read_in_bodies:
            result, node.output[0] = node.output[0], build.names.fresh(node.output[0])
            build("Identity", node.output[0], output=result)

    edit.rewrite_nodes(prepared, prepare)
    return prepared


def _repeat_for_each_channel(model: ModelProto, source: ModelProto) -> None:
    """GroupNormalization had a scale and a bias for each group. Not every release of the converter repeats them."""
    by_group = {
        walk.key(node): node.input for node in walk.nodes(source.graph) if walk.op(node) == "GroupNormalization"
    }

    def repeat(build: edit.Builder, node: NodeProto) -> None:
        if walk.op(node) == "GroupNormalization" and node.input == by_group.get(walk.key(node)):
            groups = build.constant([walk.attribute(node, "num_groups")], np.int64)
            one, flat = build.constant([1], np.int64), build.constant([-1], np.int64)
            per_group = build("Div", build("Shape", node.input[0], start=1, end=2), groups)
            for at in (1, 2):
                column = build("Unsqueeze", node.input[at], one)
                node.input[at] = build("Reshape", build("Expand", column, per_group), flat)
        build.add(node)

    if by_group:
        edit.rewrite_nodes(model, repeat)
