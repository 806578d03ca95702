"""WebGPU's shaders compute in the type of their tensor. These are the ones in which that loses more than a rounding."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from onnx_fp16.graph import walk
from onnx_fp16.targets import approximations
from onnx_fp16.targets.cuda.rounding import fused, standard
from onnx_fp16.targets.kernel import Kernel

_SOFTMAX_LANES = 256  # 64 threads add a row up, each in a vector of 4.


def _exp(kernel: Kernel) -> str:
    """It is a power of two, whose exponent is rounded."""
    exponent = kernel.compute("Mul", kernel.node.input[0], math.log2(math.e))
    return kernel.build("Exp", kernel.build("Mul", exponent, kernel.build.constant(math.log(2))))


def _softmax(kernel: Kernel) -> str:
    """Each lane's sum of like terms falls short, by a sixteenth of a rounding step for each term that it has."""
    build, result = kernel.build, kernel.plain()
    if build.opset < 13:
        shape, axis = build("Shape", build("Flatten", result, axis=walk.attribute(kernel.node, "axis", 1))), 1
    else:
        shape, axis = build("Shape", result), walk.attribute(kernel.node, "axis", -1)
    count = build("Cast", build("Gather", shape, build.constant(axis, np.int64)), to=TensorProto.FLOAT)
    excess = build("Mul", count, build.constant(kernel.half.epsilon / 16 / _SOFTMAX_LANES))
    return build("Mul", result, build("Add", excess, build.constant(1)))


def _by_channel(kernel: Kernel, value: str, scale: str | None = None, shift: str | None = None) -> str:
    """`value * scale + shift` along the second axis, for a value of any rank."""
    build = kernel.build
    zeros = build("Mul", kernel.node.input[1], build.constant(0))
    ones = build("Add", zeros, build.constant(1))
    return build("BatchNormalization", value, scale or ones, shift or zeros, zeros, ones, epsilon=0.0)


def _instance_norm(kernel: Kernel) -> str:
    """The statistics are fp32. But they become a factor and a shift in fp16, which cancel where the mean is large."""
    build, (value, scale, bias) = kernel.build, kernel.node.input
    mean = build("GlobalAveragePool", value)
    centred = build("Sub", value, mean)
    variance = build("GlobalAveragePool", build("Mul", centred, centred))
    deviation = build("Sqrt", build("Add", variance, build.constant(walk.attribute(kernel.node, "epsilon", 1e-5))))
    factor = _by_channel(kernel, build("Reciprocal", deviation), scale)
    shift = _by_channel(kernel, build("Neg", build("Mul", mean, factor)), shift=bias)
    return build("Add", kernel.compute("Mul", value, kernel.round(factor)), kernel.round(shift))


def _batch_norm(kernel: Kernel) -> str:
    compute, node = kernel.compute, kernel.node
    if len(node.output) > 1:  # It is training, and so takes its statistics from the batch.
        return kernel.plain()
    value, scale, bias, mean, variance = node.input
    inverse = compute("Div", 1.0, compute("Sqrt", compute("Add", variance, walk.attribute(node, "epsilon", 1e-5))))
    value = kernel.round(_by_channel(kernel, value, shift=kernel.build("Neg", mean)))
    for factor in (inverse, scale):
        value = kernel.round(_by_channel(kernel, value, factor))
    return _by_channel(kernel, value, shift=bias)


INNER_ROUNDING: dict[str, Callable[[Kernel], str]] = {
    **standard.REDUCTIONS,
    **approximations.INNER_ROUNDING,
    "Elu": standard.exponential_unit,
    "Exp": _exp,
    "Softplus": standard.softplus,
    "Softmax": _softmax,
    "InstanceNormalization": _instance_norm,
    "BatchNormalization": _batch_norm,
    "com.microsoft.SkipLayerNormalization": fused.skip_norm,
    "com.microsoft.SkipSimplifiedLayerNormalization": fused.skip_norm,
}
