"""Spells two things in another way, with the same standard operators, because runtimes treat that spelling better."""

from __future__ import annotations

from onnx import NodeProto

from onnx_fp16.graph import walk
from onnx_fp16.graph.fusion import norms
from onnx_fp16.graph.fusion.view import View
from onnx_fp16.graph.passes import Context


def respell_rms_norms(context: Context) -> int:
    """onnxruntime fuses an RMSNorm as it loads it, casts included, but only one that has a Pow and a Div."""
    if not any(node.op_type == "ReduceMean" for node in walk.nodes(context.model.graph)):
        return 0
    return View(context).sweep(norms.ROOTS, _respell_rms_norm)


def multiply_outer_products(context: Context) -> int:
    """Rotary angles are exported as a MatMul over an axis of one. A GPU gives that TF32's ten bits, but not a Mul."""
    if not any(node.op_type in ("Sin", "Cos") for node in walk.nodes(context.model.graph)):
        return 0
    return View(context).sweep(["MatMul"], _multiply_outer_product)


def _respell_rms_norm(view: View, node: NodeProto) -> bool:
    norm = norms.spelled_out(view, node)
    if norm is None or norm.centred or not norm.scale or len(norm.sizes) != 1:
        return False
    inverse = view.producer(node.input[node.input[0] == norm.source], "Div")
    if norm.reads == 2 and (inverse or view.producer(node.input[1], "Sqrt")):
        return False
    build = view.build
    mean = build.with_axes("ReduceMean", build("Pow", norm.source, build.constant(2)), [-1])
    root = build("Sqrt", build("Add", mean, build.constant(norm.epsilon)))
    return view.replace(node, "Div", [norm.source, root])


def _multiply_outer_product(view: View, node: NodeProto) -> bool:
    later = view.flow.downstream([node.output[0]], lambda step, _: step.op in ("Transpose", "Concat", "Sin", "Cos"))
    if not any(step.op in ("Sin", "Cos") for step in later):
        return False
    left, right = (view.shape(name) or () for name in node.input)
    is_outer = min(len(left), len(right)) > 1 and left[-1] == right[-2] == 1
    return is_outer and view.replace(node, "Mul", list(node.input))
