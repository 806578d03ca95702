"""Follows dynamic sizes through a graph, to tell which axes are equal.

Fused operators broadcast little, so a fusion must know that two axes have the same size in every run. ONNX's own
inference forgets a dynamic size at the first Reshape, so with it no export with a dynamic batch could be fused.

The idea is to give each dynamic size a symbol, and to follow the symbols along two tracks. `shapes` says what
the axes of each value are. `contents` says what the small integer tensors that exporters compute sizes with hold.
Shape takes symbols from the first track to the second, and Reshape, Expand, Tile and Range take them back. With `x`
of shape [B, S, 48]:

    s = Shape(x)                        contents[s] = [B, S, 48]
    t = Concat(Slice(s, 0, 2), 3, -1)   contents[t] = [B, S, 3, -1]
    y = Reshape(x, t)                   shapes[y] = [B, S, 3, 16]

The invariant is that two equal symbols are equal in every run. A size that cannot be worked out gets a new symbol,
which equals nothing else and so can only stop a fusion. A computed size is named by how it was computed, so that
`past + S` is the same symbol wherever it comes up.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import zip_longest

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from onnx_fp16.graph import types, walk
from onnx_fp16.graph.operators import COMPARISONS, ops
from onnx_fp16.graph.shapes import Shape, declared_shape, may_be_inferred_wrongly
from onnx_fp16.graph.stored import stored_tensors

_UNKNOWN = (*types.INFERENCE_ERRORS, onnx.defs.SchemaError, LookupError)
"""Raised where an input is unknown, or where the node is for the runtime to complain of."""

_MAX_RANK = 8
_LONGEST = 64  # Elements of a vector that is followed. A graph can double one with each node.
_TO_THE_END = 2**31 - 1
_BROADCASTING = COMPARISONS | ops("Add And Div Max Min Mod Mul Or Pow Sub Sum Where")
_LIKE_FIRST_INPUT = ops("BiasGelu FastGelu Gelu QuickGelu RotaryEmbedding")


@dataclass(frozen=True)
class Size:
    """The symbol of a dynamic size. Those of one name are equal."""

    name: str
    origin: tuple[str, int] | None = field(default=None, compare=False)
    """The value and axis that it came from. It is read only there, since exports misname axes."""


Dim = int | Size
Dims = tuple[Dim, ...]
_PartialShape = Sequence[Dim | None]
"""None stands for an axis of which nothing is known."""


class Sizes:
    def __init__(self, model: ModelProto, protected: Collection[str] = ()) -> None:
        """What a `protected` node computes is not followed, since a fusion would then bypass that node."""
        self.shapes: dict[str, Dims] = {}
        self.contents: dict[str, np.ndarray] = {}
        """The elements of the scalars and vectors that hold sizes. An element that is unknown is None."""

        self._model, self._protected, self._opset = model, protected, walk.opset(model)
        self._types = types.infer_types(model)
        self._symbols: dict[tuple[object, ...], Size] = {}
        """By how each was computed."""
        self._upper_bounds: dict[Dim, Dim] = {}
        """For the length of a slice that starts at 0, the end that it was given."""
        self._differences: dict[tuple[Dim, Dim], Dim] = {}
        """For a sum and one of its two terms, the other."""
        self._negated: dict[str, Size] = {}
        """The values that hold minus one size. They are not among the contents, since to a Reshape −1 means more."""
        self._stored = stored_tensors(model)
        self._small_tensors: dict[str, TensorProto] = {}

        self._note_stored_tensors()
        self._note_inputs()
        self._follow(model.graph)

    def _note_stored_tensors(self) -> None:
        for name, stored in self._stored.items():
            if stored.is_fixed:
                self.shapes[name] = tuple(stored.dims)
            if stored.size <= _MAX_RANK and (values := stored.small_value()) is not None:
                self._small_tensors[name] = stored.tensor
                if values.dtype.kind == "i" and values.ndim <= 1:
                    self.contents[name] = values.astype(object)

    def _note_inputs(self) -> None:
        for value in self._model.graph.input:
            if value.name not in self.shapes and (shape := declared_shape(value)) is not None:
                # An axis called "past + 1" or the like gets a new symbol, since such sums are often wrong.
                dims = (Size(size) if isinstance(size, str) and size.isidentifier() else size for size in shape)
                self._note_shape(value.name, dims)

    def _follow(self, graph: GraphProto) -> None:
        for node in graph.node:
            for body in walk.subgraphs(node):
                self._follow(body)
            with suppress(*_UNKNOWN):
                for name, shape in zip(node.output, self._output_shapes(node), strict=False):
                    if name and shape is not None:
                        self._note_shape(name, shape)
            with suppress(*_UNKNOWN):
                content = self._content(node) if walk.key(node) not in self._protected else None
                if content is not None and (array := np.asarray(content, object)).ndim <= 1 and array.size <= _LONGEST:
                    self.contents[node.output[0]] = array
            self._note_negation(node)

    def _note_negation(self, node: NodeProto) -> None:
        op, source = walk.op(node), walk.input_at(node, 0)
        if op == "Neg" and source in self.contents and self.contents[source].size == 1:
            if isinstance(size := self.contents[source].item(), Size):
                self._negated[node.output[0]] = size
        elif op in ("Unsqueeze", "Reshape") and source in self._negated:
            self._negated[node.output[0]] = self._negated[source]

    def _note_shape(self, value: str, shape: Iterable[Dim | str | None]) -> None:
        dims: list[Dim] = []
        for axis, size in enumerate(shape):
            if not isinstance(size, int | Size):
                size = self._symbol("axis", value, axis)
            if isinstance(size, Size) and not size.origin:
                size = replace(size, origin=(value, axis))
            dims.append(size)
        self.shapes[value] = tuple(dims)

    # Arithmetic on sizes

    def _symbol(self, *computation: object) -> Size:
        return self._symbols.setdefault(computation, Size(f"#{len(self._symbols)}"))

    def _combine(self, op: str, terms: Sequence[Dim]) -> Dim:
        """The sum of the terms for Add, and their product for Mul."""
        combine = sum if op == "Add" else math.prod
        fixed = combine(term for term in terms if isinstance(term, int))
        dynamic = [term for term in terms if isinstance(term, Size)]
        if len(dynamic) == 1 and fixed == combine(()):
            return dynamic[0]
        total = self._symbol(op, fixed, *sorted(size.name for size in dynamic)) if dynamic else fixed
        if op == "Add" and len(terms) == 2:
            self._differences[total, terms[0]] = terms[1]
            self._differences[total, terms[1]] = terms[0]
        return total

    def _undo(self, op: str, left: Dim, right: Dim) -> Dim | None:
        """A difference or a quotient. A dynamic one may be negative or zero, which means more to a Reshape."""
        if isinstance(left, int) and isinstance(right, int) and right > 0 and left >= right:
            return left - right if op == "Sub" else left // right
        return self._differences.get((left, right)) if op == "Sub" else None

    def _quotient(self, dividend: Dims, divisor: list[Dim]) -> Dim | None:
        """One product over another. None unless the division cancels exactly."""
        above = math.prod(size for size in dividend if isinstance(size, int))
        below = math.prod(size for size in divisor if isinstance(size, int))
        symbols = Counter(size for size in dividend if isinstance(size, Size))
        symbols.subtract(size for size in divisor if isinstance(size, Size))
        if not below or above % below or min(symbols.values(), default=0) < 0:
            return None
        return self._combine("Mul", [above // below, *symbols.elements()])

    def is_at_most(self, size: Dim, bound: Dim) -> bool:
        """Whether `size` is the length of a slice that was asked to be `bound` long."""
        return self._upper_bounds.get(size) == bound

    def _broadcast(self, first: Dims, second: Dims) -> Dims:
        pairs = zip_longest(reversed(first), reversed(second), fillvalue=1)
        return tuple(self._broadcast_axis(*pair) for pair in pairs)[::-1]

    def _broadcast_axis(self, one: Dim, other: Dim) -> Dim:
        if one == other or other == 1 or self._upper_bounds.get(other) == one:
            return one
        if one == 1 or isinstance(other, int) or self._upper_bounds.get(one) == other:
            return other
        if isinstance(one, int):
            return one
        return self._symbol("larger", frozenset((one, other)))

    # The first track: the shapes of a node's outputs

    def _output_shapes(self, node: NodeProto) -> Sequence[_PartialShape | None]:
        op, inputs = walk.op(node), node.input
        if op in _BROADCASTING:
            return [reduce(self._broadcast, (self.shapes[name] for name in inputs))]
        if op == "MatMul" and min(len(self.shapes[name]) for name in inputs) > 1:
            return [self._product(node)]
        if op == "Reshape" and len(inputs) > 1 and inputs[1] in self.contents:
            return [self._reshaped(node)]
        if op in ("Expand", "Tile") and inputs[1] in self.contents and None not in self.contents[inputs[1]]:
            shape, given = self.shapes[inputs[0]], tuple(self.contents[inputs[1]].flat)
            if op == "Expand":
                return [self._broadcast(shape, given)]
            return [[self._combine("Mul", pair) for pair in zip(shape, given, strict=True)]]
        if op == "ConstantOfShape" and inputs[0] in self.contents:
            return [list(self.contents[inputs[0]].flat)]
        if op == "Range" and (length := self._range_length(node)):
            return [(length,)]
        if op == "Slice" and len(inputs) > 3 and inputs[3] in self.contents:
            return [self._sliced(node)]
        if node.domain == "com.microsoft":
            return self._fused(node)
        shapes = self._ask_onnx(node)
        if op == "Concat" and shapes[0] is not None and all(name in self.shapes for name in inputs):
            return [self._concatenated(node)]
        return shapes

    def _product(self, node: NodeProto) -> Dims:
        left, right = (self.shapes[name] for name in node.input)
        return (*self._broadcast(left[:-2], right[:-2]), left[-2], right[-1])

    def _reshaped(self, node: NodeProto) -> _PartialShape:
        source, shape = self.shapes.get(node.input[0]), list(self.contents[node.input[1]].flat)
        for axis, size in enumerate(shape):
            if size == 0 and not walk.attribute(node, "allowzero"):  # A zero copies the source's axis.
                shape[axis] = source[axis] if source else None
        open_axes = [axis for axis, size in enumerate(shape) if size in (-1, None)]
        if source is not None and len(open_axes) == 1:
            shape[open_axes[0]] = self._quotient(source, [size for size in shape if size not in (-1, None)])
            return shape
        return [None if axis in open_axes else size for axis, size in enumerate(shape)]

    def _range_length(self, node: NodeProto) -> Size | None:
        start, limit, step = (self.contents.get(name, np.array(None)).item() for name in node.input)
        length = limit if start == 0 else self._differences.get((limit, start))
        if step != 1 or not isinstance(length, Size):
            return None
        if start == 0:
            return length
        return Size(length.name)  # Without its origin, since the sum may be from another scope.

    def _sliced(self, node: NodeProto) -> _PartialShape:
        def bound(position: int, at: int) -> Dim | None:
            name = walk.input_at(node, position)
            if not name:
                return 1  # The steps may be left out.
            return self.contents[name][at] if name in self.contents else None

        shape: list[Dim | None] = list(self.shapes[node.input[0]])
        for at, axis in enumerate(self.contents[node.input[3]].flat):
            start, end = bound(1, at), bound(2, at)
            if node.input[1] in self._negated and isinstance(end, int) and end >= _TO_THE_END:
                start, end = 0, self._negated[node.input[1]]  # The last so many are as many as the first so many.
            shape[axis] = self._slice_length(shape[axis], start, end, bound(4, at))
        return shape

    def _slice_length(self, size: Dim | None, start: Dim | None, end: Dim | None, step: Dim | None) -> Dim | None:
        if isinstance(size, int) and isinstance(start, int) and isinstance(end, int) and isinstance(step, int):
            return len(range(size)[start:end:step]) if step > 0 else None  # Runtimes clamp backward ones otherwise.
        if (start, step) != (0, 1) or end is None:
            return None
        if isinstance(end, int):
            return size if end >= _TO_THE_END else None
        if end == size:
            return end
        length = self._symbol("at most", end, size)
        self._upper_bounds[length] = end
        return length

    def _concatenated(self, node: NodeProto) -> _PartialShape:
        axis = walk.attribute(node, "axis")
        shape = list(self.shapes[node.input[-1]])  # Not the first: a cache has its own names for the axes.
        shape[axis] = self._combine("Add", [self.shapes[name][axis] for name in node.input])
        return shape

    def _fused(self, node: NodeProto) -> Sequence[_PartialShape | None]:
        first = self.shapes[node.input[0]]
        if node.op_type == "EmbedLayerNormalization":
            return [(*first, self.shapes[node.input[2]][1])]
        if node.op_type == "Attention":
            return [(*first[:2], walk.attribute(node, "qkv_hidden_sizes", [None])[-1])]
        if node.op_type in ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"):
            return [first, None, None, first]
        return [first] if node.op_type in _LIKE_FIRST_INPUT else []

    def _ask_onnx(self, node: NodeProto) -> list[_PartialShape | None]:
        """ONNX's inference for one node, with the symbols passed in and out as the names of axes."""
        if walk.subgraphs(node):
            return []
        symbols: dict[object, Size] = {}
        declared = {}
        for name in filter(None, node.input):
            shape = self.shapes.get(name)
            symbols = {size.name: size for size in shape or () if isinstance(size, Size)} | symbols
            spelled = None if shape is None else [size if isinstance(size, int) else size.name for size in shape]
            declared[name] = helper.make_tensor_type_proto(types.element_type(self._types[name]), spelled)
        schema = onnx.defs.get_schema(node.op_type, self._opset, node.domain)
        small = {name: self._small_tensors[name] for name in declared if name in self._small_tensors}
        imports = list(self._model.opset_import)
        found = onnx.shape_inference.infer_node_outputs(schema, node, declared, small, None, imports)

        def shape_of(output: str) -> _PartialShape | None:
            inferred = declared_shape(found[output]) if output in found else None
            if inferred is None:
                return None
            if may_be_inferred_wrongly(node, self._stored):
                return self._unchanged_leading_axes(node, inferred, symbols)
            return [size if isinstance(size, int) else symbols.get(size) for size in inferred]

        return list(map(shape_of, node.output))

    def _unchanged_leading_axes(self, node: NodeProto, inferred: Shape, symbols: dict[object, Size]) -> _PartialShape:
        """A pool or a Resize may be inferred wrongly along its image, but not in the batch and the channels."""
        given = self.shapes.get(node.input[0], ())[:2]
        sizes = [size if isinstance(size, int) else symbols.get(size) for size in inferred]
        return [size if given[axis : axis + 1] == (size,) else None for axis, size in enumerate(sizes)]

    # The second track: what a node's output holds

    def _content(self, node: NodeProto) -> object:
        op = walk.op(node)
        if op == "Shape" and node.input[0] in self.shapes:
            return self.shapes[node.input[0]][walk.attribute(node, "start") : walk.attribute(node, "end")]
        if op == "Concat" and self._types.get(node.output[0]) == "tensor(int64)":
            return [size for name in node.input for size in self._elements(name)]
        if not node.input or not all(name in self.contents for name in node.input):
            return None
        inputs = [self.contents[name] for name in node.input]
        if any(size is None for array in inputs for size in array.flat):
            return None
        return self._computed(node, inputs)

    def _computed(self, node: NodeProto, inputs: list[np.ndarray]) -> object:
        """The node's result, where all that it reads is known. None for an operator that is not followed."""
        op, (first, *others) = walk.op(node), inputs
        if op == "Cast" and walk.attribute(node, "to") in (TensorProto.INT32, TensorProto.INT64):
            return first
        if op == "Unsqueeze" and first.ndim == 0 and self._rank(node) == 1:
            return first.reshape(1)
        if op in ("Add", "Mul") and all(isinstance(size, Size) or size >= 0 for array in inputs for size in array.flat):
            return np.frompyfunc(lambda *terms: self._combine(op, terms), 2, 1)(*inputs)
        if op in ("Sub", "Div"):
            return np.frompyfunc(partial(self._undo, op), 2, 1)(*inputs)
        if op == "Where":
            return np.where(first.astype(bool), *others)

        if not all(isinstance(size, int) for array in others for size in array.flat):
            return None  # The remaining operators take numbers, and no symbols, after their first input.
        if op in ("Squeeze", "Reshape") and (rank := self._rank(node)) in (0, 1):
            return first.reshape([-1] * rank)
        if op == "Gather":
            return first[others[0].astype(int)]
        if op == "Slice" and others and (len(others) < 4 or others[3].item() == 1):
            return first[others[0].item() : others[1].item()]
        if op == "Equal" and (others[0] < 0).all():  # How exporters look for a -1 among sizes.
            return first == others[0]
        return None

    def _elements(self, vector: str) -> list[Dim | None]:
        (length,) = self.shapes[vector]
        if not isinstance(length, int) or length > _MAX_RANK:
            raise LookupError(vector)
        return list(self.contents.get(vector, [None] * length))

    def _rank(self, node: NodeProto) -> int | None:
        shape = self._output_shapes(node)[0]
        return None if shape is None else len(shape)
