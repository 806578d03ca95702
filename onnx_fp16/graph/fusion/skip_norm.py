"""A residual sum and the normalisation after it, with the bias before it."""

from __future__ import annotations

from onnx import NodeProto, TensorProto

from onnx_fp16.graph import walk
from onnx_fp16.graph.fusion import norms
from onnx_fp16.graph.fusion.norms import Norm
from onnx_fp16.graph.fusion.view import View, operand_orders

ROOTS = ("LayerNormalization", "RMSNormalization", *norms.ROOTS)


def skip_layer_norm(view: View, node: NodeProto) -> bool:
    norm = any_norm(view, node)
    return norm is not None and norm.centred and _replace(view, norm)


def skip_rms_norm(view: View, node: NodeProto) -> bool:
    norm = any_norm(view, node)
    return norm is not None and not norm.centred and _replace(view, norm)


def any_norm(view: View, node: NodeProto) -> Norm | None:
    if node.op_type in norms.ROOTS:
        return norms.spelled_out(view, node)
    source, scale, shift = (walk.input_at(node, at) for at in range(3))
    shape, parameters = view.shape(source), [view.weight(name) for name in (scale, shift) if name]
    if not shape or any(tensor is None or tuple(tensor.dims) != shape[-1:] for tensor in parameters):
        return None
    if any(node.output[1:]) or walk.attribute(node, "axis", -1) not in (-1, len(shape) - 1):
        return None
    if walk.attribute(node, "stash_type", TensorProto.FLOAT) != TensorProto.FLOAT:
        return None
    centred, sizes = node.op_type == "LayerNormalization", tuple(view.stored[scale].dims)
    return Norm(node, source, centred, sizes, walk.attribute(node, "epsilon", 1e-5), scale, shift)


def _replace(view: View, norm: Norm) -> bool:
    total, shape = view.producer(norm.source, "Add"), view.shape(norm.source)
    if total is None:
        return False
    if shape is None or len(shape) not in (2, 3) or norm.sizes != shape[-1:]:
        view.decline(norm.last, "its input is not known to have two or three axes, with the last alone normalised")
        return False
    if any(view.shape(term) != shape for term in total.input):
        view.decline(norm.last, "the terms of its sum are not known to have one shape")
        return False
    (branch, skip), bias = total.input, ""
    for one, other in operand_orders(total):
        if biased := view.with_vector(view.inner(one, "Add")):
            (branch, bias), skip = biased, other
            break
    scale = norm.scale_or_ones(view)
    parameters = [scale, norm.shift, bias] if norm.centred else [scale, bias]
    op = "SkipLayerNormalization" if norm.centred else "SkipSimplifiedLayerNormalization"
    view.replace(norm.last, f"com.microsoft.{op}", [branch, skip, *parameters], epsilon=norm.epsilon)
    del norm.last.output[1:]
    if view.uses[norm.source] > norm.reads:
        norm.last.output.extend(["", "", view.release(norm.source)])
    return True
