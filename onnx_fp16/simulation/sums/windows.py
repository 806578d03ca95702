"""Gathers what some positions of a convolution or a pool read, as im2col does for all of them."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import NodeProto, TensorProto

from onnx_fp16.graph import walk
from onnx_fp16.graph.edit import Builder
from onnx_fp16.simulation.sums.steps import axis_size, count_up, ints


def windows(build: Builder, node: NodeProto, kernel: Sequence[str], positions: str) -> str:
    """[batch, channels, taps, positions], with zeros in the padding. `kernel` has the size of each of its axes."""
    source, result, rank = node.input[0], node.output[0], len(kernel)
    zero, one = ints(build, 0), ints(build, 1)
    tap_count = build("ReduceProd", build("Concat", *kernel, axis=0))
    taps = build("Reshape", count_up(build, tap_count), ints(build, -1, 1))
    flat, pitch, conditions = zero, one, []
    for axis in reversed(range(rank)):
        size, result_size = (axis_size(build, name, 2 + axis) for name in (source, result))
        stride, dilation = (
            ints(build, walk.attribute(node, name, [1] * rank)[axis]) for name in ("strides", "dilations")
        )
        position, positions = build("Mod", positions, result_size), build("Div", positions, result_size)
        reach = build("Mul", build("Mod", taps, kernel[axis]), dilation)
        taps = build("Div", taps, kernel[axis])
        span = build("Add", build("Mul", build("Sub", kernel[axis], one), dilation), one)
        if node.op_type == "ConvTranspose":
            padding = _leading_padding(build, node, axis, _overhang(build, size, stride, span, result_size))
            stretched = build("Sub", build("Add", position, padding), reach)
            conditions.append(build("Equal", build("Mod", stretched, stride), zero))
            place = build("Div", stretched, stride)
        else:
            padding = _leading_padding(build, node, axis, _overhang(build, result_size, stride, span, size))
            place = build("Add", build("Sub", build("Mul", position, stride), padding), reach)
        conditions += [build("Greater", place, ints(build, -1)), build("Less", place, size)]
        flat, pitch = build("Add", flat, build("Mul", place, pitch)), build("Mul", pitch, size)

    is_inside = conditions.pop()
    for condition in conditions:
        is_inside = build("And", is_inside, condition)
    read = build(
        "Gather", build("Reshape", source, ints(build, 0, 0, -1)), build("Where", is_inside, flat, zero), axis=2
    )
    return build("Mul", read, build("Cast", is_inside, to=TensorProto.FLOAT))


def _overhang(build: Builder, count: str, stride: str, span: str, size: str) -> str:
    """How far `count` windows reach beyond an axis of this size."""
    covered = build("Add", build("Mul", build("Sub", count, ints(build, 1)), stride), span)
    return build("Max", build("Sub", covered, size), ints(build, 0))


def _leading_padding(build: Builder, node: NodeProto, axis: int, total: str) -> str:
    mode = walk.attribute(node, "auto_pad", b"NOTSET")
    if not mode.startswith(b"SAME") and not walk.attribute(node, "output_shape"):
        pads = walk.attribute(node, "pads")
        return ints(build, pads[axis] if pads else 0)
    smaller_half = build("Div", total, ints(build, 2))
    return smaller_half if mode == b"SAME_UPPER" else build("Sub", total, smaller_half)
