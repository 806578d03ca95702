"""Adds a long half-precision product up in parts, where the target holds its running sum in the half type.

Each part is a short sum in the half type, and the parts are added in fp32. With n parts, a sum of mixed signs has
1 / sqrt(n) of its error, and one of like terms no longer stalls. Unlike a product in fp32, this leaves the weights in
the half type once they are loaded.

A MatMul or a Gemm becomes one MatMul with a batch of parts. A Conv becomes one Conv for each range of its channels.
"""

from __future__ import annotations

import math
import secrets
from collections.abc import Mapping
from itertools import pairwise

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from onnx_fp16.graph import edit, walk
from onnx_fp16.graph.flow import Step
from onnx_fp16.graph.passes.dead import prune
from onnx_fp16.graph.shapes import certain_shapes
from onnx_fp16.graph.stored import stored_tensors
from onnx_fp16.precision.facts import Facts
from onnx_fp16.storage.scratch import Scratch
from onnx_fp16.targets import HalfType

MOST_PARTS = 16  # Each part's result takes as much memory as the whole product's.

_MARK = secrets.token_hex(8)  # No file can come with it.
_WIDEST = 2**16  # The columns of all parts together. Each part is a whole result, as wide as a vocabulary may be.


def possible_parts(facts: Facts, step: Step) -> list[int]:
    """The numbers of parts that the product can be added up in, from 1 upwards."""
    shape, node = facts.shapes.get(walk.input_at(step.node, 1), ()), step.node
    terms = facts.terms.get(step)
    if (
        step in facts.quantised.products
        or not terms
        or not shape
        or not all(isinstance(size, int) and size for size in shape)
    ):
        return [1]
    if step.op == "Conv" and walk.attribute(node, "group", 1) == 1:
        return list(range(1, min(int(shape[1] or 1), MOST_PARTS) + 1))
    if step.op in ("MatMul", "Gemm") and len(shape) == 2 and not walk.attribute(node, "transA"):
        columns = math.prod(size for size in shape if isinstance(size, int)) // terms
        return [count for count in range(1, min(MOST_PARTS, _WIDEST // columns or 1) + 1) if terms % count == 0]
    return [1]


def parts_for(facts: Facts, step: Step, longest: int) -> int:
    """The fewest parts that have at most `longest` terms each, or else the most that are possible."""
    options = possible_parts(facts, step)
    return next((count for count in options if (facts.terms[step] or 0) <= longest * count), options[-1])


def marked(model: ModelProto, parts: Mapping[str, int]) -> ModelProto:
    """A copy in which these products can be found again after a conversion has renamed their values."""
    result, shapes = edit.copy(model), certain_shapes(model)
    for node in walk.nodes(result.graph):
        if count := parts.get(walk.key(node)):
            node.doc_string += f"{_MARK} {count} {' '.join(map(str, shapes[node.input[1]]))}"
    return result


def add_up_in_parts(model: ModelProto, half: HalfType, scratch: Scratch) -> None:
    """Rewrite the marked products of a converted model."""
    weights = _Weights(model, scratch)

    def rewrite(build: edit.Builder, node: NodeProto) -> None:
        node.doc_string, _, numbers = node.doc_string.partition(_MARK)
        if not numbers:
            return build.add(node)
        count, *shape = map(int, numbers.split())
        total = (_convolution if node.op_type == "Conv" else _matrix)(build, node, count, shape, weights)
        build("Cast", total, to=half.element, output=node.output[0])

    edit.rewrite_nodes(model, rewrite)
    prune(model, only=weights.replaced)


def _matrix(build: edit.Builder, node: NodeProto, count: int, shape: list[int], weights: _Weights) -> str:
    (source, matrix), is_transposed = node.input[:2], bool(walk.attribute(node, "transB"))
    terms, columns = reversed(shape) if is_transposed else shape
    by_row = build("Reshape", source, build.constant([-1, count, terms // count], np.int64))
    product = edit.copy(node)
    batches = [build("Transpose", by_row, perm=[1, 0, 2]), weights.as_batch(build, matrix, count, shape, is_transposed)]
    edit.become(product, "MatMul", batches)
    product.output[0] = build.names.fresh(f"{node.output[0]}_parts")
    build.add(product)
    total = build.with_axes("ReduceSum", build("Cast", product.output[0], to=TensorProto.FLOAT), [0], keepdims=0)
    if node.op_type == "MatMul":
        leading = _slice(build, build("Shape", source), 0, -1, axis=0)
        return build.reshape(total, leading, build.constant([columns], np.int64))

    def times(value: str, attribute: str) -> str:
        factor = walk.attribute(node, attribute, 1.0)
        return value if factor == 1 else build("Mul", value, build.constant(factor))

    total, bias = times(total, "alpha"), walk.input_at(node, 2)
    return build("Add", total, times(build("Cast", bias, to=TensorProto.FLOAT), "beta")) if bias else total


def _convolution(build: edit.Builder, node: NodeProto, count: int, shape: list[int], weights: _Weights) -> str:
    total = ""
    for start, end in pairwise(shape[1] * at // count for at in range(count + 1)):
        part = edit.copy(node)
        part.input[:2] = [
            _slice(build, node.input[0], start, end, axis=1),
            weights.channels(build, node.input[1], start, end),
        ]
        part.output[0] = build.names.fresh(f"{node.output[0]}_part")
        if total:  # The first part has the bias, and the node's name.
            part.name = build.names.fresh(f"{walk.label(node)}/part")
            del part.input[2:]
        build.add(part)
        widened = build("Cast", part.output[0], to=TensorProto.FLOAT)
        total = build("Add", total, widened) if total else widened
    return total


def _slice(build: edit.Builder, value: str, start: int, end: int, axis: int) -> str:
    if build.opset < 10:
        return build("Slice", value, starts=[start], ends=[end], axes=[axis])
    return build("Slice", value, *(build.constant([number], np.int64) for number in (start, end, axis)))


class _Weights:
    """Stores a weight in the layout that the parts need. One that is computed or shared is rearranged by nodes."""

    def __init__(self, model: ModelProto, scratch: Scratch) -> None:
        uses = edit.use_counts(model.graph)
        stored = stored_tensors(model).items()
        self._own = {name: edit.copy(each.tensor) for name, each in stored if each.is_fixed and uses[name] == 1}
        self._scratch = scratch
        self.replaced: set[str] = set()

    def as_batch(self, build: edit.Builder, name: str, count: int, shape: list[int], is_transposed: bool) -> str:
        terms, columns = reversed(shape) if is_transposed else shape
        sizes = [count, terms // count, columns]
        if name not in self._own:
            by_term = build("Transpose", name, perm=[1, 0]) if is_transposed else name
            return build("Reshape", by_term, build.constant(sizes, np.int64))
        tensor = self._own[name]
        tensor = self._scratch.derived(tensor, "transposed", np.transpose) if is_transposed else edit.copy(tensor)
        tensor.dims[:] = sizes
        return self._store(build, name, tensor)

    def channels(self, build: edit.Builder, name: str, start: int, end: int) -> str:
        if name not in self._own:
            return _slice(build, name, start, end, axis=1)
        part = self._scratch.derived(self._own[name], (start, end), lambda values: values[:, start:end])
        return self._store(build, name, part)

    def _store(self, build: edit.Builder, original: str, tensor: TensorProto) -> str:
        tensor.name = build.names.fresh(f"{original}_part")
        edit.add_initializer(build.model, build.model.graph, tensor)
        self.replaced.add(original)
        return tensor.name
