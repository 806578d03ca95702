"""onnxruntime's operators that add before they normalise or activate. The sum is held in fp16."""

from __future__ import annotations

import numpy as np
from onnx import NodeProto, TensorProto

from onnx_fp16.graph import edit, walk
from onnx_fp16.graph.edit import Builder
from onnx_fp16.targets.cuda.rounding.standard import one_plus_decay
from onnx_fp16.targets.kernel import Kernel, Store

_EPSILON = 1e-12  # These operators' default.


def bias_gelu(kernel: Kernel) -> str:
    node = kernel.node
    node.input[:] = [biased(kernel.build, node, kernel.round)]
    node.op_type = node.op_type.removeprefix("Bias")
    return kernel.plain()


def bias_split_gelu(kernel: Kernel) -> str:
    return split_gelu(kernel.build, kernel.node, kernel.round)


def split_gelu(build: Builder, node: NodeProto, store: Store) -> str:
    halves = build("Reshape", biased(build, node, store), build.constant([0, 0, 2, -1], np.int64))
    left, right = (build("Gather", halves, build.constant(at, np.int64), axis=2) for at in (0, 1))
    return build("Mul", left, build("Gelu", right, domain="com.microsoft"))


def bias_add(kernel: Kernel) -> str:
    return sum_with_bias(kernel.build, kernel.node, kernel.round)


def sum_with_bias(build: Builder, node: NodeProto, store: Store) -> str:
    return build("Add", store(build("Add", *node.input[:2])), node.input[2])


def quick_gelu(kernel: Kernel) -> str:
    """Up to onnxruntime 1.26, the sigmoid of a negative value is 1 less that of its size, both in fp16."""
    build, value = kernel.build, kernel.node.input[0]
    scaled = kernel.round(build("Mul", value, build.constant(walk.attribute(kernel.node, "alpha", 1.702))))
    upper = kernel.round(build("Reciprocal", one_plus_decay(kernel, scaled)))
    is_negative = build("Less", scaled, build.constant(0))
    return build("Mul", value, build("Where", is_negative, build("Sub", build.constant(1), upper), upper))


def rotary(kernel: Kernel) -> str:
    """Both products are rounded before they are added. The operator gives each alone if the other table is zero."""
    build, node = kernel.build, kernel.node
    cos_at = 2 if node.domain == "com.microsoft" else 1

    def with_zeros(*positions: int) -> str:
        copy = edit.copy(node)
        copy.name, copy.output[0] = build.names.fresh("rotary"), build.names.fresh("rotary")
        for at in positions:
            copy.input[at] = build("Mul", node.input[at], build.constant(0))
        build.add(copy)
        return copy.output[0]

    total = build("Add", kernel.round(with_zeros(cos_at)), kernel.round(with_zeros(cos_at + 1)))
    if walk.attribute(node, "rotary_embedding_dim"):  # The channels that are not turned came through twice.
        return build("Sub", total, with_zeros(cos_at, cos_at + 1))
    return total


def skip_norm(kernel: Kernel) -> str:
    build, node = kernel.build, kernel.node
    centred = node.op_type == "SkipLayerNormalization"
    total, mean, square = skip_statistics(build, node, kernel.round)
    inverse = _inverse_deviation(kernel, mean, square)
    extras = (mean or build("Mul", inverse, build.constant(0)), inverse, total)
    for name, value in zip(node.output[1:], extras, strict=False):
        if name:
            build("Identity", value, output=name)
    return _normalised(kernel, total, mean, inverse, node.input[2], walk.input_at(node, 3) if centred else "")


def embed_norm(kernel: Kernel) -> str:
    """The CPU's kernel still looks the rows up, and counts the mask."""
    build, node = kernel.build, kernel.node
    outputs = [*node.output[1:], "", ""][:2]
    node.output[1:] = [name or build.names.fresh("embedding") for name in outputs]
    kernel.plain()
    total = kernel.round(node.output[2])
    mean, square = _statistics(build, total, kernel.round, centred=True)
    return _normalised(kernel, total, mean, _inverse_deviation(kernel, mean, square), *node.input[5:7])


def biased(build: Builder, node: NodeProto, store: Store) -> str:
    return store(build("Add", *node.input)) if walk.input_at(node, 1) else node.input[0]


def skip_statistics(build: Builder, node: NodeProto, store: Store) -> tuple[str, str, str]:
    """The sum, its mean (empty for an RMSNorm) and its mean square."""
    centred = node.op_type == "SkipLayerNormalization"
    total, bias = node.input[0], walk.input_at(node, 4 if centred else 3)
    for term in filter(None, (bias, node.input[1])):
        total = store(build("Add", total, term))
    return total, *_statistics(build, total, store, centred)


def _statistics(build: Builder, total: str, store: Store, centred: bool) -> tuple[str, str]:
    """Up to onnxruntime 1.26 each value is divided by the width, and these and their products are summed in fp16."""
    width = build("Gather", build("Shape", total), build.constant([-1], np.int64))
    shares = store(build("Div", total, build("Cast", width, to=TensorProto.FLOAT)))
    square = store(build.with_axes("ReduceSum", store(build("Mul", shares, total)), [-1]))
    return store(build.with_axes("ReduceSum", shares, [-1])) if centred else "", square


def _inverse_deviation(kernel: Kernel, mean: str, square: str) -> str:
    build, store = kernel.build, kernel.round
    variance = store(build("Sub", square, store(build("Mul", mean, mean)))) if mean else square
    epsilon = store(build.constant(walk.attribute(kernel.node, "epsilon", _EPSILON)))
    return store(build("Reciprocal", build("Sqrt", store(build("Add", variance, epsilon)))))


def _normalised(kernel: Kernel, total: str, mean: str, inverse: str, scale: str, shift: str) -> str:
    build = kernel.build
    centred = kernel.round(build("Sub", total, mean)) if mean else total
    scaled = build("Mul", kernel.round(build("Mul", centred, scale)), inverse)
    return build("Add", scaled, shift) if shift else scaled
