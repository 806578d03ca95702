"""Erf, Tanh and GELU as WebGPU and ARM64 compute them: by formulas in the half type, which lose digits near zero."""

from __future__ import annotations

import math
from collections.abc import Callable

from onnx_fp16.graph import walk
from onnx_fp16.targets.kernel import Kernel

# Abramowitz and Stegun's formula 7.1.26, the highest power first.
_ERF_SLOPE, _ERF_POLYNOMIAL = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def _erf(kernel: Kernel, value: str) -> str:
    """It is 1 less a product that is nearly 1 near zero."""
    compute = kernel.compute
    size = kernel.build("Abs", value)
    place = compute("Div", 1.0, compute("Add", compute("Mul", size, _ERF_SLOPE), 1.0))
    first, *others = _ERF_POLYNOMIAL
    polynomial = compute("Mul", place, first)
    for coefficient in others:
        polynomial = compute("Mul", compute("Add", polynomial, coefficient), place)
    bell = compute("Exp", kernel.build("Neg", compute("Mul", size, size)))
    return kernel.build("Mul", kernel.build("Sign", value), compute("Sub", 1.0, compute("Mul", polynomial, bell)))


def _tanh(kernel: Kernel, value: str) -> str:
    """It starts from exp(-2|x|), which is nearly 1 near zero."""
    compute = kernel.compute
    decay = compute("Exp", compute("Mul", kernel.build("Abs", value), -2.0))
    size = compute("Div", compute("Sub", 1.0, decay), compute("Add", decay, 1.0))
    return kernel.build("Mul", kernel.build("Sign", value), size)


def _gelu(kernel: Kernel) -> str:
    compute, node = kernel.compute, kernel.node
    value = compute("Add", *node.input) if walk.input_at(node, 1) else node.input[0]
    if node.op_type == "FastGelu" or walk.attribute(node, "approximate") == b"tanh":
        slope = compute("Add", compute("Mul", compute("Mul", value, 0.035677408), value), math.sqrt(2 / math.pi))
        step = _tanh(kernel, compute("Mul", value, slope))
    else:
        step = _erf(kernel, compute("Mul", value, math.sqrt(0.5)))
    return kernel.build("Mul", compute("Mul", value, 0.5), compute("Add", step, 1.0))


def _of_its_input(function: Callable[[Kernel, str], str]) -> Callable[[Kernel], str]:
    return lambda kernel: function(kernel, kernel.node.input[0])


INNER_ROUNDING: dict[str, Callable[[Kernel], str]] = {
    "Erf": _of_its_input(_erf),
    "Tanh": _of_its_input(_tanh),
    **dict.fromkeys(("Gelu", "com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu"), _gelu),
}
