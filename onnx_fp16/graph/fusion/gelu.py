"""Gelu in its erf and tanh forms, with the factors in any order."""

from __future__ import annotations

import math

import numpy as np
from onnx import NodeProto

from onnx_fp16.graph import walk
from onnx_fp16.graph.fusion.view import View
from onnx_fp16.graph.types import FLOAT

ROOTS = ("Mul", "Div")

_ARGUMENTS = {
    "Erf": np.array([0, math.sqrt(0.5)]),
    "Tanh": math.sqrt(2 / math.pi) * np.array([0, 1, 0, 0.044715]),
}
"""The coefficients of the polynomial in x that each form takes."""

_DIGITS = 1e-5  # Models write these constants to six digits or more.
_MAX_DEPTH = 6


def gelu(view: View, node: NodeProto) -> bool:
    """To ONNX's operator."""
    source, form = _spelled_out(view, node)
    return bool(form) and view.replace(node, "Gelu", [source], approximate="tanh" if form == "Tanh" else "none")


def bias_gelu(view: View, node: NodeProto) -> bool:
    """To onnxruntime's operators, which also add the bias before it, and exist in every opset."""
    if standard := node.op_type == "Gelu":
        source, form = node.input[0], "Tanh" if walk.attribute(node, "approximate") == b"tanh" else "Erf"
    else:
        source, form = _spelled_out(view, node)
    if not form or view.types.get(source) != FLOAT:
        return False
    reads = 1 if standard else _reads(view, node, source)
    biased = view.with_vector(view.inner(source, "Add", uses=reads))
    if standard and not biased:
        return False
    op = "FastGelu" if form == "Tanh" else "BiasGelu" if biased else "Gelu"
    return view.replace(node, f"com.microsoft.{op}", biased or [source])


def _spelled_out(view: View, node: NodeProto) -> tuple[str, str]:
    """The x and the f of `x * (1 + f(...)) / 2`; both empty if the node is something else."""
    coefficient, factors = _factors(view, node, _MAX_DEPTH)
    for source, gate in (factors, factors[::-1]) if len(factors) == 2 and coefficient == 0.5 else ():
        curved, one = view.with_scalar(view.inner(gate, "Add")) or ("", 0.0)
        curve = view.inner(curved, *_ARGUMENTS) if one == 1 else None
        found = _polynomial(view, curve.input[0], source, _MAX_DEPTH) if curve is not None else None
        if curve is not None and found is not None and view.types.get(source) == FLOAT:
            wanted = _ARGUMENTS[curve.op_type]
            if len(found) == len(wanted) and np.allclose(found, wanted, rtol=_DIGITS, atol=0):
                return source, curve.op_type
    return "", ""


def _factors(view: View, node: NodeProto, depth: int) -> tuple[float, list[str]]:
    """A product as its number and its other factors."""
    if scaled := view.with_scalar(node):
        names, number = [scaled[0]], scaled[1]
        coefficient = number if node.op_type == "Mul" else 1 / number if number else math.nan
    elif node.op_type == "Mul":
        names, coefficient = list(node.input), 1.0
    else:
        return 1.0, [node.output[0]]
    factors = []
    for name in names:
        inner = view.inner(name, *ROOTS) if depth else None
        number, more = (1.0, [name]) if inner is None else _factors(view, inner, depth - 1)
        coefficient *= number
        factors += more
    return coefficient, factors


def _polynomial(view: View, value: str, source: str, depth: int) -> np.ndarray | None:
    """The value's coefficients as a polynomial in `source`."""
    if value == source:
        return np.array([0.0, 1.0])
    node = view.inner(value, "Add", "Mul", "Div", "Pow") if depth else None
    if node is None:
        return None
    operand, number = view.with_scalar(node) or (node.input[0], None)
    first = _polynomial(view, operand, source, depth - 1)
    second = _polynomial(view, node.input[1], source, depth - 1) if number is None else np.array([number])
    if first is None or second is None:
        return None
    if node.op_type == "Div":
        return first / number if number else None
    if node.op_type == "Pow":
        return np.polynomial.polynomial.polypow(first, int(number)) if number in (2, 3) else None
    return (np.polynomial.polynomial.polyadd if node.op_type == "Add" else np.convolve)(first, second)


def _reads(view: View, node: NodeProto, source: str) -> int:
    """How often the match that ends in this node reads its source."""
    earlier = (view.inner(name, "Add", "Mul", "Div", "Pow", *_ARGUMENTS) for name in node.input if name != source)
    return list(node.input).count(source) + sum(_reads(view, other, source) for other in earlier if other is not None)
