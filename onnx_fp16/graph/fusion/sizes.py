"""Follows dynamic sizes through a graph, to tell which axes are equal.

ONNX's inference forgets a dynamic size at the first Reshape, and fused operators broadcast little,
so without this no export with a dynamic batch could be fused safely.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import zip_longest

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper

from onnx_fp16.graph import types, walk
from onnx_fp16.graph.passes import Context
from onnx_fp16.graph.shapes import declared_shape
from onnx_fp16.graph.stored import stored_tensors

_UNKNOWN = (*types.INFERENCE_ERRORS, onnx.defs.SchemaError, LookupError)
"""Raised where an input is unknown, or where the node is for the runtime to complain of."""

_MAX_RANK = 8
_TO_THE_END = 2**31 - 1
_BROADCASTING = frozenset(
    """Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul Or Pow Sub Sum
    Where""".split()  # noqa: SIM905
)
_LIKE_FIRST_INPUT = frozenset({"BiasGelu", "FastGelu", "Gelu", "QuickGelu"})


@dataclass(frozen=True)
class Size:
    """A dynamic size. Those of one name are equal."""

    name: str
    origin: tuple[str, int] | None = field(default=None, compare=False)
    """The value and axis that it came from. It is read only there, since exports misname axes."""


Dim = int | Size
Dims = tuple[Dim, ...]


class Sizes:
    def __init__(self, context: Context) -> None:
        self._context, self._opset = context, walk.opset(context.model)
        self._types = types.infer_types(context.model)
        self._derived: dict[tuple[object, ...], Size] = {}
        self._limits: dict[Dim, Dim] = {}
        self._differences: dict[tuple[Dim, Dim], Dim] = {}
        self._scores: set[str] = set()
        self._small: dict[str, TensorProto] = {}
        self.shapes: dict[str, Dims] = {}
        self.contents: dict[str, np.ndarray] = {}
        """The elements of the scalars and vectors that hold sizes."""
        for name, stored in stored_tensors(context.model).items():
            if stored.is_fixed:
                self.shapes[name] = tuple(stored.dims)
            if stored.size <= _MAX_RANK and (values := stored.small_value()) is not None:
                self._small[name] = stored.tensor
                if values.dtype.kind == "i" and values.ndim <= 1:
                    self.contents[name] = values.astype(object)
        for value in context.model.graph.input:
            if value.name not in self.shapes and (shape := declared_shape(value)) is not None:
                named = (Size(size) if isinstance(size, str) and size.isidentifier() else size for size in shape)
                self._note(value.name, named)
        self._graph(context.model.graph)

    def _graph(self, graph: GraphProto) -> None:
        for node in graph.node:
            for inner in walk.subgraphs(node):
                self._graph(inner)
            with suppress(*_UNKNOWN):
                for name, shape in zip(node.output, self._shapes(node), strict=False):
                    if name and shape is not None:
                        self._note(name, shape)
            with suppress(*_UNKNOWN):
                content = self._content(node) if self._context.may_change(node) else None
                if content is not None and (array := np.asarray(content, object)).ndim <= 1:
                    self.contents[node.output[0]] = array

    def _note(self, value: str, shape: Iterable[Dim | str | None]) -> None:
        dims: list[Dim] = []
        for axis, size in enumerate(shape):
            known = size if isinstance(size, int | Size) else self._derive("axis", value, axis)
            dims.append(replace(known, origin=(value, axis)) if isinstance(known, Size) and not known.origin else known)
        self.shapes[value] = tuple(dims)

    def _derive(self, *recipe: object) -> Size:
        return self._derived.setdefault(recipe, Size(f"#{len(self._derived)}"))

    def _total(self, op: str, terms: Sequence[Dim]) -> Dim:
        """The sum or product."""
        combine = sum if op == "Add" else math.prod
        fixed = combine(term for term in terms if isinstance(term, int))
        dynamic = [term for term in terms if isinstance(term, Size)]
        if len(dynamic) == 1 and fixed == combine(()):
            return dynamic[0]
        total = self._derive(op, fixed, *sorted(size.name for size in dynamic)) if dynamic else fixed
        if op == "Add" and len(terms) == 2:
            self._differences |= {(total, terms[0]): terms[1], (total, terms[1]): terms[0]}
        return total

    def _shapes(self, node: NodeProto) -> Sequence[Sequence[Dim | None] | None]:
        op, inputs = walk.op(node), node.input
        if op in _BROADCASTING:
            return [self._elementwise(node)]
        if op == "MatMul" and min(len(self.shapes[name]) for name in inputs) > 1:
            left, right = (self.shapes[name] for name in inputs)
            if len(left) == len(right) == 4:
                self._scores.add(node.output[0])
            return [(*self._broadcast(left[:-2], right[:-2]), left[-2], right[-1])]
        if op == "Reshape" and len(inputs) > 1 and inputs[1] in self.contents:
            return [self._reshaped(node)]
        if op == "Expand" and inputs[1] in self.contents and None not in self.contents[inputs[1]]:
            return [self._broadcast(self.shapes[inputs[0]], tuple(self.contents[inputs[1]].flat))]
        if op == "Tile" and inputs[1] in self.contents and None not in self.contents[inputs[1]]:
            pairs = zip(self.shapes[inputs[0]], self.contents[inputs[1]].flat, strict=True)
            return [[self._total("Mul", pair) for pair in pairs]]
        if op == "Range":
            start, limit, step = (self.contents.get(name, np.array(None)).item() for name in inputs)
            length = limit if start == 0 else self._differences.get((limit, start))
            if step == 1 and isinstance(length, Size):
                return [(Size(length.name),)] if start else [(length,)]  # The sum may be from another scope.
        if op == "Slice" and len(inputs) > 3 and inputs[3] in self.contents:
            return [self._sliced(node)]
        if node.domain == "com.microsoft":
            return self._fused(node)
        shapes = self._ask_onnx(node)
        if op == "Concat" and shapes[0] is not None and all(name in self.shapes for name in inputs):
            axis = walk.attribute(node, "axis")
            shapes[0] = list(self.shapes[inputs[-1]])  # Not the first: a cache has its own names for the axes.
            shapes[0][axis] = self._total("Add", [self.shapes[name][axis] for name in inputs])
        return shapes

    def _ask_onnx(self, node: NodeProto) -> list[list[Dim | None] | None]:
        if walk.subgraphs(node):
            return []
        known: dict[object, Size] = {}
        declared = {}
        for name in filter(None, node.input):
            shape = self.shapes.get(name)
            known = {size.name: size for size in shape or () if isinstance(size, Size)} | known
            spelled = None if shape is None else [size if isinstance(size, int) else size.name for size in shape]
            declared[name] = helper.make_tensor_type_proto(types.element_type(self._types[name]), spelled)
        schema = onnx.defs.get_schema(node.op_type, self._opset, node.domain)
        small = {name: self._small[name] for name in declared if name in self._small}
        imports = list(self._context.model.opset_import)
        found = onnx.shape_inference.infer_node_outputs(schema, node, declared, small, None, imports)
        shapes = [declared_shape(found[name]) if name in found else None for name in node.output]
        return [None if s is None else [d if isinstance(d, int) else known.get(d) for d in s] for s in shapes]

    def _fused(self, node: NodeProto) -> Sequence[Sequence[Dim | None] | None]:
        first = self.shapes[node.input[0]]
        if node.op_type == "Attention":
            return [(*first[:2], walk.attribute(node, "qkv_hidden_sizes", [None])[-1])]
        if node.op_type in ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"):
            return [first, None, None, first]
        return [first] if node.op_type in _LIKE_FIRST_INPUT else []

    def _elementwise(self, node: NodeProto) -> Dims:
        scores = next((self.shapes[name] for name in node.input if name in self._scores), None)
        shape = reduce(self._broadcast, (self.shapes[name] for name in node.input if name in self.shapes or not scores))
        if scores is None or len(shape) != len(scores):
            return shape
        self._scores.add(node.output[0])  # A mask fits its scores, however its sizes were computed.
        return tuple(own if isinstance(own, Size) else size for own, size in zip(scores, shape, strict=True))

    def _broadcast(self, first: Dims, second: Dims) -> Dims:
        def joint(one: Dim, other: Dim) -> Dim:
            if one == other or other == 1 or self._limits.get(other) == one:
                return one
            if one == 1 or isinstance(other, int) or self._limits.get(one) == other:
                return other
            return one if isinstance(one, int) else self._derive("larger", frozenset((one, other)))

        return tuple(joint(*pair) for pair in zip_longest(first[::-1], second[::-1], fillvalue=1))[::-1]

    def _reshaped(self, node: NodeProto) -> list[Dim | None]:
        source, target = self.shapes.get(node.input[0]), list(self.contents[node.input[1]].flat)
        if not walk.attribute(node, "allowzero"):
            target = [(source[axis] if source else None) if size == 0 else size for axis, size in enumerate(target)]
        open_axes = [axis for axis, size in enumerate(target) if size in (-1, None)]
        rest = [size for size in target if size not in (-1, None)]
        for axis in open_axes:
            target[axis] = self._quotient(source, rest) if source is not None and len(open_axes) == 1 else None
        return target

    def _quotient(self, dividend: Dims, divisor: list[Dim]) -> Dim | None:
        above, below = (math.prod(size for size in sizes if isinstance(size, int)) for sizes in (dividend, divisor))
        left = Counter(size for size in dividend if isinstance(size, Size))
        left.subtract(size for size in divisor if isinstance(size, Size))
        if not below or above % below or min(left.values(), default=0) < 0:
            return None
        return self._total("Mul", [above // below, *left.elements()])

    def _sliced(self, node: NodeProto) -> list[Dim | None]:
        shape: list[Dim | None] = list(self.shapes[node.input[0]])
        for at, axis in enumerate(self.contents[node.input[3]].flat):
            start, end, step = (
                1 if not name else self.contents[name][at] if name in self.contents else None
                for name in (node.input[1], node.input[2], walk.input_at(node, 4))
            )
            size = shape[axis]
            if isinstance(size, int) and all(isinstance(bound, int) for bound in (start, end, step)):
                shape[axis] = len(range(size)[start:end:step])
            elif (start, step) != (0, 1):
                shape[axis] = None
            elif isinstance(end, Size) and end != size:
                shape[axis] = part = self._derive("at most", end, size)
                self._limits[part] = end
            elif isinstance(end, Size):
                shape[axis] = end
            elif end is None or end < _TO_THE_END:
                shape[axis] = None
        return shape

    def _content(self, node: NodeProto) -> object:
        """What the node's output holds, with None for an element that is unknown."""
        op = walk.op(node)
        if op == "Shape" and node.input[0] in self.shapes:
            return self.shapes[node.input[0]][walk.attribute(node, "start") : walk.attribute(node, "end")]
        if op == "Concat" and self._types.get(node.output[0]) == "tensor(int64)":
            return [size for name in node.input for size in self._elements(name)]
        if not node.input or not all(name in self.contents for name in node.input):
            return None
        first, *rest = given = [self.contents[name] for name in node.input]
        if any(size is None for array in given for size in array.flat):
            return None
        fixed = all(isinstance(size, int) for array in rest for size in array.flat)
        if op == "Cast" and walk.attribute(node, "to") in (TensorProto.INT32, TensorProto.INT64):
            return first
        if op == "Unsqueeze" and first.ndim == 0 and self._rank(node) == 1:
            return first.reshape(1)
        if op in ("Squeeze", "Reshape") and fixed and (rank := self._rank(node)) in (0, 1):
            return first.reshape([-1] * rank)
        if op == "Gather" and fixed:
            return first[rest[0].astype(int)]
        if op == "Slice" and fixed and rest and (len(rest) < 4 or rest[3].item() == 1):
            return first[rest[0].item() : rest[1].item()]
        if op in ("Add", "Mul") and all(isinstance(s, Size) or s >= 0 for array in given for s in array.flat):
            return np.frompyfunc(lambda *terms: self._total(op, terms), 2, 1)(*given)
        if op == "Equal" and fixed and (rest[0] < 0).all():  # How exporters look for a -1 among sizes.
            return first == rest[0]
        return np.where(first.astype(bool), *rest) if op == "Where" else None

    def _elements(self, vector: str) -> list[Dim | None]:
        (length,) = self.shapes[vector]
        if not isinstance(length, int) or length > _MAX_RANK:
            raise LookupError(vector)
        return list(self.contents.get(vector, [None] * length))

    def _rank(self, node: NodeProto) -> int | None:
        shape = self._shapes(node)[0]
        return None if shape is None else len(shape)
