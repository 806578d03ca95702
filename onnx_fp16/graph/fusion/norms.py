"""Spelled-out LayerNorm and RMSNorm."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from onnx_fp16.graph import walk
from onnx_fp16.graph.fusion.view import View, operand_orders
from onnx_fp16.graph.types import FLOAT

ROOTS = ("Div", "Mul")
"""The node that divides by the deviation."""


@dataclass(frozen=True)
class RmsDivision:
    """`value / sqrt(mean(value²) + epsilon)`. Nothing else reads what lies between the value and the divisor."""

    value: str
    divisor: str
    mean: NodeProto
    guard: NodeProto
    """It adds the epsilon."""
    epsilon: float
    reads: int
    """How often the value is read to square it."""
    is_inverse: bool
    """Whether the divisor is one over the root, so that the value is multiplied by it."""


@dataclass(frozen=True)
class Norm:
    last: NodeProto
    source: str
    centred: bool
    sizes: tuple[int, ...]
    """Of the trailing axes that it normalises."""
    epsilon: float
    scale: str
    shift: str
    reads: int = 1
    """How often it reads its source."""

    def scale_or_ones(self, view: View) -> str:
        return self.scale or view.store(np.ones(self.sizes, np.float32), f"{self.last.output[0]}_scale")


def layer_norm(view: View, node: NodeProto) -> bool:
    norm = spelled_out(view, node)
    return norm is not None and norm.centred and _replace(view, norm, "LayerNormalization")


def rms_norm(view: View, node: NodeProto) -> bool:
    norm = spelled_out(view, node)
    return norm is not None and not norm.centred and _replace(view, norm, "RMSNormalization")


def _replace(view: View, norm: Norm, op: str) -> bool:
    inputs = [norm.source, norm.scale_or_ones(view), norm.shift]
    return view.replace(norm.last, op, inputs, axis=-len(norm.sizes), epsilon=norm.epsilon)


def rms_division(view: View, node: NodeProto) -> RmsDivision | None:
    """The match that ends in this node, if the node divides a value by the root of its mean square."""
    is_inverse = node.op_type == "Mul"
    for value, divisor in operand_orders(node):
        guard = view.inner(_under_root(view, divisor, is_inverse), "Add")
        variance, epsilon = view.with_scalar(guard) or ("", 0.0)
        mean = view.inner(variance, "ReduceMean")
        if guard is not None and mean is not None and (reads := _square_reads(view, mean.input[0], value)):
            return RmsDivision(value, divisor, mean, guard, epsilon, reads, is_inverse)
    return None


def spelled_out(view: View, node: NodeProto) -> Norm | None:
    """The same over the last axes, with the centring before it and the scale and the shift after it."""
    division = rms_division(view, node)
    if division is None or division.epsilon < 0 or view.types.get(division.value) != FLOAT:
        return None
    value, count = division.value, _trailing_axes(view, division.mean)
    if not count:
        return None
    source = _before_centring(view, view.inner(value, "Sub", uses=division.reads + 1), count)
    scaled = view.reader(node.output[0], "Mul")
    scale = _parameter(view, scaled, count)
    axes = view.stored[scale].dims if scale else (view.shape(value) or ())[-count:]
    sizes = tuple(size for size in axes if isinstance(size, int))
    if len(sizes) != count:
        return None
    last = scaled if scaled is not None and scale else node
    shifted = view.reader(last.output[0], "Add") if source else None
    shift = _parameter(view, shifted, count)
    last = shifted if shifted is not None and shift else last
    reads = 2 if source else division.reads + 1
    return Norm(last, source or value, bool(source), sizes, division.epsilon, scale, shift, reads)


def _under_root(view: View, value: str, inverse: bool) -> str:
    """What the value is the square root of, or one over it. Empty if it is not."""
    base, exponent = view.with_scalar(view.inner(value, "Pow")) or ("", 0.0)
    if exponent == (-0.5 if inverse else 0.5):
        return base
    node = view.inner(value, "Reciprocal", "Div") if inverse else view.inner(value, "Sqrt")
    if node is None or (node.op_type == "Div" and view.scalar(node.input[0]) != 1):
        return ""
    return _under_root(view, node.input[-1], inverse=False) if inverse else node.input[0]


def _square_reads(view: View, square: str, value: str) -> int:
    """How often `square` reads the value to square it; 0 if it is something else."""
    product = view.inner(square, "Mul")
    if product is not None and list(product.input) == [value, value]:
        return 2
    return int(view.with_scalar(view.inner(square, "Pow")) == (value, 2))


def _trailing_axes(view: View, mean: NodeProto) -> int:
    """Over how many axes the mean is taken, if they are the last and are kept; else 0."""
    stored = view.stored.get(walk.input_at(mean, 1))
    axes = stored.small_value() if stored else walk.attribute(mean, "axes")
    if axes is None or not walk.attribute(mean, "keepdims", 1):
        return 0
    rank = len(view.shape(mean.input[0]) or ())
    found = sorted(int(axis) - rank if axis >= 0 else int(axis) for axis in np.ravel(axes))
    return len(found) if found == list(range(-len(found), 0)) else 0


def _before_centring(view: View, difference: NodeProto | None, count: int) -> str:
    mean = view.inner(difference.input[1], "ReduceMean") if difference is not None else None
    if difference is None or mean is None or mean.input[0] != difference.input[0]:
        return ""
    return mean.input[0] if _trailing_axes(view, mean) == count else ""


def _parameter(view: View, node: NodeProto | None, count: int) -> str:
    """The node's stored operand, if it has the shape of the normalised axes."""
    for value, name in operand_orders(node) if node is not None else ():
        tensor = view.weight(name)
        if tensor is not None and len(tensor.dims) == count:
            known = (view.shape(value) or (None,) * count)[-count:]
            pairs = zip(known, tensor.dims, strict=False)
            if all(own == size if isinstance(own, int) else size > 1 for own, size in pairs):
                return name
    return ""
