"""Raises a model to a later opset."""

from __future__ import annotations

import onnx.defs
from onnx import ModelProto, helper, version_converter

from onnx_fp16.errors import InputError
from onnx_fp16.graph import walk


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
        result = version_converter.convert_version(model, opset)
    except Exception as error:  # The converter's C++ errors share no narrower base.
        cause = str(error).rpartition("failed:")[2].strip().rstrip(".")
        raise InputError(f"onnx cannot raise the model from opset {current} to {opset}: {cause}.") from None
    result.ir_version = max(result.ir_version, helper.find_min_ir_version_for([helper.make_opsetid("", opset)]))
    # The converter writes the shapes that it inferred into the interface.
    for values, own in ((result.graph.input, model.graph.input), (result.graph.output, model.graph.output)):
        declared = {value.name: value for value in own}
        for value in values:
            value.CopyFrom(declared.get(value.name, value))
    return result
