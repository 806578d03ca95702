"""Lays the sums of each operator out as matrix products, which `steps.py` can repeat.

Each function in `LAYOUTS` takes a node that is not yet in the graph, and returns the value that stands for its result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
from onnx import NodeProto, TensorProto

from onnx_fp16.errors import RunError
from onnx_fp16.graph import edit, einsum, walk
from onnx_fp16.graph.shapes import Shape
from onnx_fp16.simulation.sums.heads import by_head
from onnx_fp16.simulation.sums.steps import Product, axis_size, count_up, ints, stepped
from onnx_fp16.simulation.sums.windows import windows
from onnx_fp16.targets import HalfType, accumulation
from onnx_fp16.targets.kernel import rounded

_END = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Summing:
    build: edit.Builder
    sums: accumulation.HalfSums
    half: HalfType
    shapes: Callable[[], Mapping[str, Shape]]
    later_bias: str

    def stepped(self, product: Product) -> str:
        return stepped(self.build, product, self.sums.terms_per_rounding, self.half)

    def again(self, node: NodeProto, *inputs: str) -> str:
        """Add a copy of the node that has other first inputs."""
        twin = edit.copy(node)
        twin.input[: len(inputs)] = inputs
        twin.name, twin.output[0] = self.build.names.fresh("twin"), self.build.names.fresh("twin")
        self.build.add(twin)
        return twin.output[0]

    def spread(self, node: NodeProto, *factors: str) -> str:
        return self.build("Sqrt", self.again(node, *(self.build("Mul", name, name) for name in factors)))

    def unknown(self, node: NodeProto, cause: str) -> RunError:
        return RunError(
            f"the sums of the {self.half.label} {node.op_type} {walk.label(node)!r} cannot be simulated: {cause}"
        )


def _matrices(summing: Summing, left: str, right: str, exact: str | None = None, start: str | None = None) -> str:
    """The product of two values that have at least two axes each."""
    build = summing.build
    spread = build("Sqrt", build("MatMul", build("Mul", left, left), build("Mul", right, right)))

    def factors(rows: str) -> tuple[str, str]:
        return build("Gather", left, rows, axis=-2), right

    exact = exact or build("MatMul", left, right)
    return summing.stepped(Product(exact, spread, axis_size(build, left, -1), factors, start=start))


def _matmul(summing: Summing, node: NodeProto) -> str:
    """A vector on the left becomes one row, and on the right one column."""
    build, (left, right) = summing.build, node.input
    build.add(node)
    shape = build("Shape", right)
    rank = build("Max", build("Shape", shape), ints(build, 2))
    as_matrix = build("Slice", build("Concat", shape, ints(build, 1), axis=0), ints(build, 0), rank)
    left, right = build.with_axes("Unsqueeze", left, [0]), build("Reshape", right, as_matrix)
    has_bias = summing.later_bias and summing.sums.starts_from_bias
    start = build("Cast", summing.later_bias, to=TensorProto.FLOAT) if has_bias else None
    return _matrices(summing, left, right, node.output[0], start)


def _gemm(summing: Summing, node: NodeProto) -> str:
    build, alpha = summing.build, walk.attribute(node, "alpha", 1.0)
    if walk.attribute(node, "transBatchA") or walk.attribute(node, "transBatchB"):
        raise summing.unknown(node, "it transposes the batch axes")
    left, right = (
        build("Einsum", name, equation="...ab->...ba") if walk.attribute(node, flag) else name
        for name, flag in zip(node.input, ("transA", "transB"), strict=False)
    )
    bias = walk.input_at(node, 2) and build("Mul", node.input[2], build.constant(walk.attribute(node, "beta", 1.0)))
    start = bias if summing.sums.starts_from_bias else None
    result = build("Mul", _matrices(summing, left, right, start=start), build.constant(alpha))
    return build("Add", result, bias) if bias else result


def _einsum(summing: Summing, node: NodeProto) -> str:
    build, parts = summing.build, einsum.as_matmul(node)
    if not einsum.summed_letters(node):
        return summing.again(node)
    if parts is None:
        raise summing.unknown(node, "it is not a product of two operands")
    operands, result = einsum.sides(node)
    batch = "." * ("." in result) + parts.batch

    def transposed(value: str, old: str, new: str) -> str:
        new = new if "." in old else new.replace(".", "")
        return build("Einsum", value, equation=f"{old}->{new}".replace(".", "..."))

    left, row_sizes, _ = _as_matrices(
        build,
        transposed(node.input[0], operands[0], batch + parts.rows + parts.summed),
        len(parts.rows),
        len(parts.summed),
    )
    right, _, column_sizes = _as_matrices(
        build,
        transposed(node.input[1], operands[1], batch + parts.summed + parts.columns),
        len(parts.summed),
        len(parts.columns),
    )
    product = _matrices(summing, left, right)
    batch_sizes = build("Slice", build("Shape", product), ints(build, 0), ints(build, -2))
    apart = build.reshape(product, batch_sizes, row_sizes, column_sizes)
    return transposed(apart, batch + parts.rows + parts.columns, result)


def _as_matrices(build: edit.Builder, value: str, row_axes: int, column_axes: int) -> tuple[str, str, str]:
    """Merge the last axes into two. Also returns the sizes of those that became the rows, and the columns."""
    shape = build("Shape", value)
    borders = [0, -(row_axes + column_axes) or _END, -column_axes or _END, _END]
    batch, rows, columns = (
        build("Slice", shape, ints(build, start), ints(build, end)) for start, end in pairwise(borders)
    )
    counts = (build("ReduceProd", build("Concat", sizes, ints(build, 1), axis=0)) for sizes in (rows, columns))
    return build.reshape(value, batch, *counts), rows, columns


def _convolution(summing: Summing, node: NodeProto) -> str:
    """Kernels that keep the channels last take the terms tap by tap, and within a tap channel by channel."""
    build, (source, weights), bias = summing.build, node.input[:2], walk.input_at(node, 2)
    rank = len(walk.attribute(node, "kernel_shape", ())) or len(summing.shapes().get(weights, ())) - 2
    if rank < 1:
        raise summing.unknown(node, "the number of its axes is not known")
    del node.input[2:]
    build.add(node)
    groups, rest = ints(build, walk.attribute(node, "group", 1)), ints(build, -1)
    batch, channels = axis_size(build, source, 0), build("Div", axis_size(build, source, 1), groups)
    filters = build("Div", axis_size(build, node.output[0], 1), groups)
    terms = build("Div", build("Size", weights), axis_size(build, node.output[0], 1))

    def factors(positions: str) -> tuple[str, str]:
        kernel = [axis_size(build, weights, 2 + axis) for axis in range(rank)]
        read = windows(build, node, kernel, positions)
        by_group = build.reshape(read, batch, groups, channels, rest, build("Shape", positions))
        right = build.reshape(build("Transpose", by_group, perm=[0, 1, 3, 2, 4]), batch, groups, terms, rest)
        if node.op_type == "Conv":
            left = build("Transpose", build.reshape(weights, groups, filters, channels, rest), perm=[0, 1, 3, 2])
        else:
            left = build("Transpose", build.reshape(weights, groups, channels, filters, rest), perm=[0, 2, 3, 1])
        return build.reshape(left, groups, filters, terms), right

    spread = summing.spread(node, source, weights)
    spread = build.reshape(spread, batch, groups, filters, _positions(build, spread))
    start = build.reshape(bias, groups, filters, rest) if bias and summing.sums.starts_from_bias else None
    result = summing.stepped(Product(node.output[0], spread, terms, factors, row_axis=-1, start=start))
    return build("Add", result, build("Reshape", bias, ints(build, -1, *[1] * rank))) if bias else result


def _positions(build: edit.Builder, image: str) -> str:
    return build("ReduceProd", build("Slice", build("Shape", image), ints(build, 2), ints(build, _END)))


def _average_pool(summing: Summing, node: NodeProto) -> str:
    build, source, kernel = summing.build, node.input[0], walk.attribute(node, "kernel_shape")
    build.add(node)
    count = math.prod(kernel)

    def factors(positions: str) -> tuple[str, str]:
        ones = build("Expand", build.constant(1), ints(build, 1, count))
        return ones, windows(build, node, [ints(build, size) for size in kernel], positions)

    spread = summing.spread(node, source)
    spread = build.reshape(
        spread, ints(build, -1), axis_size(build, spread, 1), ints(build, 1), _positions(build, spread)
    )
    return summing.stepped(
        Product(node.output[0], spread, ints(build, count), factors, row_axis=-1, divisor=build.constant(count))
    )


def _reduction(summing: Summing, node: NodeProto) -> str:
    """The terms are taken one after the other, which is the worst order that a kernel has."""
    build, op, source = summing.build, node.op_type, node.input[0]
    if op in ("ReduceL2", "ReduceSumSquare", "ReduceL1"):
        source = build("Abs", source) if op == "ReduceL1" else build("Mul", source, source)
        node.op_type, node.input[0] = "ReduceL1", source  # Unlike ReduceSum, it takes its axes as the others do.
    build.add(node)
    keeping_axes = edit.copy(node)
    if op != "GlobalAveragePool":
        edit.set_attribute(keeping_axes, "keepdims", 1)
    spread = summing.spread(keeping_axes, source)
    shape, kept, one = build("Shape", source), build("Shape", spread), ints(build, 1)
    terms = build("Div", build("Size", source), build("Max", build("Size", spread), one))

    def factors(rows: str) -> tuple[str, str]:
        """A term's place is that of its sum's first term, plus its own place within the first sum."""
        places, origin = (
            build("Reshape", count_up(build, build("Mul", build("Size", source), one)), shape),
            build("Sub", shape, shape),
        )
        firsts = build("Gather", build("Reshape", build("Slice", places, origin, kept), ints(build, -1, 1)), rows)
        offsets = build("Reshape", build("Slice", places, origin, build("Div", shape, kept)), ints(build, 1, -1))
        left = build("Gather", build("Reshape", source, ints(build, -1)), build("Add", firsts, offsets))
        return left, build("Expand", build.constant(1), build("Concat", terms, one, axis=0))

    divisor = build("Cast", terms, to=TensorProto.FLOAT) if op in ("ReduceMean", "GlobalAveragePool") else None
    column = build.reshape(spread, build("Mul", build("Size", spread), one), one)
    result = summing.stepped(Product(node.output[0], column, terms, factors, divisor=divisor))
    return build("Sqrt", build("Abs", result)) if op == "ReduceL2" else result


def _attention(summing: Summing, node: NodeProto) -> str:
    """The operator does its own work, and gets the error that its sums would have without masks and positions."""
    build = summing.build
    heads = by_head(build, node)
    if heads is None:
        raise summing.unknown(node, "its inputs are packed, or it has a shared cache buffer")
    build.add(node)

    def attend(multiply: Callable[[str, str], str]) -> str:
        scores = build("Mul", multiply(heads.query, build("Transpose", heads.key, perm=[0, 1, 3, 2])), heads.scale)
        return multiply(build("Softmax", scores, axis=3), heads.value)

    def in_steps(left: str, right: str) -> str:
        return _matrices(summing, rounded(build, left, summing.half), right)

    errors = build("Sub", attend(in_steps), attend(partial(build, "MatMul")))
    return build("Add", node.output[0], heads.as_output(errors))


LAYOUTS: dict[str, Callable[[Summing, NodeProto], str]] = {
    "MatMul": _matmul,
    "Gemm": _gemm,
    "com.microsoft.FusedMatMul": _gemm,
    "Einsum": _einsum,
    "Conv": _convolution,
    "ConvTranspose": _convolution,
    "AveragePool": _average_pool,
    **dict.fromkeys(accumulation.REDUCTIONS | {"GlobalAveragePool"}, _reduction),
    **dict.fromkeys(accumulation.ATTENTION, _attention),
}
