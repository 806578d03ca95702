"""Kernels of ONNX's own operators."""

from __future__ import annotations

from collections.abc import Callable

from onnx import TensorProto, helper

from onnx_fp16.errors import RunError
from onnx_fp16.graph import edit, walk
from onnx_fp16.targets.cuda.load_time import folded_alpha
from onnx_fp16.targets.kernel import Kernel


def reduce_mean(kernel: Kernel) -> str:
    """The sum is stored in fp16, and then divided."""
    build, mean = kernel.build, kernel.plain()
    before, after = (build("Cast", build("Size", name), to=TensorProto.FLOAT) for name in (kernel.node.input[0], mean))
    count = build("Div", before, after)
    return build("Div", kernel.round(build("Mul", mean, count)), count)


def reduce_sum_square(kernel: Kernel) -> str:
    """The squares are stored in fp16."""
    node = kernel.node
    node.input[0] = kernel.round(kernel.build("Mul", node.input[0], node.input[0]))
    node.op_type = "ReduceL1"  # Unlike ReduceSum, it takes its axes in the same way in every opset.
    return kernel.plain()


def reduce_log_sum_exp(kernel: Kernel) -> str:
    """The differences from the maximum, their exponentials and the sum of those are stored in fp16."""
    build, node = kernel.build, kernel.node

    def reduced(op: str, value: str, keepdims: int) -> str:
        settings = {each.name: walk.attribute(node, each.name) for each in node.attribute if each.name != "keepdims"}
        return build(op, value, *node.input[1:], keepdims=keepdims, **settings)

    keepdims = walk.attribute(node, "keepdims", 1)
    differences = kernel.round(build("Sub", node.input[0], reduced("ReduceMax", node.input[0], 1)))
    total = kernel.round(reduced("ReduceL1", kernel.round(build("Exp", differences)), keepdims))
    return build("Add", kernel.round(build("Log", total)), reduced("ReduceMax", node.input[0], keepdims))


def exponential_unit(kernel: Kernel) -> str:
    """Elu and Selu round the exponential before they take 1 off it, which is most of it near zero."""
    build, node = kernel.build, kernel.node
    alpha, gamma = (1.0, 1.0) if node.op_type == "Elu" else (1.67326319, 1.05070102)
    negative_part = build("Neg", build("Relu", build("Neg", node.input[0])))
    fall = build("Sub", kernel.round(build("Exp", negative_part)), build.constant(1))
    scaled = kernel.round(build("Mul", fall, build.constant(walk.attribute(node, "alpha", alpha))))
    return build(
        "Mul", build("Add", build("Relu", node.input[0]), scaled), build.constant(walk.attribute(node, "gamma", gamma))
    )


def softplus(kernel: Kernel) -> str:
    """Up to onnxruntime 1.26, 1 + exp(-|x|) is held in fp16."""
    build, value = kernel.build, kernel.node.input[0]
    return build("Add", build("Relu", value), kernel.round(build("Log", one_plus_decay(kernel, value))))


def one_plus_decay(kernel: Kernel, value: str) -> str:
    build = kernel.build
    decay = kernel.round(build("Exp", build("Neg", build("Abs", value))))
    return kernel.round(build("Add", decay, build.constant(1)))


def reduce_log_sum(kernel: Kernel) -> str:
    return kernel.build("Log", kernel.round(kernel.build("Exp", kernel.plain())))


def variadic_sum(kernel: Kernel) -> str:
    """Each partial sum is stored in fp16."""
    total, *rest = kernel.node.input
    for term in rest:
        total = kernel.round(kernel.build("Add", total, term))
    return total


def cumulative_sum(kernel: Kernel) -> str:
    """The running sum is held in fp16."""
    build, node = kernel.build, kernel.node
    found = kernel.flow.scalar(kernel.step.inputs[1])
    if found is None:
        raise RunError(f"the fp16 CumSum {walk.label(node)!r} has a computed axis, which cannot be simulated")
    axis, backwards = int(found), walk.attribute(node, "reverse", 0)
    zeros = build("ConstantOfShape", build("Shape", build.with_axes("ReduceSum", node.input[0], [axis], keepdims=0)))
    outside = build.take()
    total, term = build.names.fresh("total"), build.names.fresh("term")
    following = kernel.round(build("Add", total, term))
    shown = build("Identity", total if walk.attribute(node, "exclusive") else following)
    inputs, outputs = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
        for names in ((total, term), (following, shown))
    )
    body = helper.make_graph(build.take(), "running_sum", inputs, outputs)
    directions = {"scan_input_directions": [backwards], "scan_output_directions": [backwards]}
    axes = {"scan_input_axes": [axis], "scan_output_axes": [axis]}
    edit.become(node, "Scan", [zeros, node.input[0]], body=body, num_scan_inputs=1, **directions, **axes)
    node.output.insert(0, build.names.fresh("grand_total"))
    for added in (*outside, node):
        build.add(added)
    return node.output[1]


def product(kernel: Kernel) -> str:
    """cuBLAS gets `alpha` in fp16, with the scalar factors beside a MatMul folded into it."""
    alpha, _ = folded_alpha(kernel.flow, kernel.step)
    error = kernel.half.rounding_ratio(alpha)
    if abs(error - 1) < 1e-3:  # No more than the rounding of those factors, which is simulated anyway.
        return kernel.plain()
    if kernel.node.op_type == "Gemm":
        edit.set_attribute(kernel.node, "alpha", walk.attribute(kernel.node, "alpha") * error)
        return kernel.plain()
    return kernel.build("Mul", kernel.plain(), kernel.build.constant(error))


REDUCTIONS: dict[str, Callable[[Kernel], str]] = {
    "ReduceMean": reduce_mean,
    "ReduceSumSquare": reduce_sum_square,
    "ReduceLogSumExp": reduce_log_sum_exp,
    "ReduceLogSum": reduce_log_sum,
    "CumSum": cumulative_sum,
    "Sum": variadic_sum,
}
"""The other targets promise no more precision in these than CUDA has."""
