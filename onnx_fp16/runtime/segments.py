"""Cuts a graph into segments, so that only one segment's weights need be in memory at a time.

A segment is a run of consecutive nodes, as a model of its own. It takes as inputs the values that earlier segments
computed, and returns those that later ones read. The nodes are the same as in the whole graph, and so are the results.

Two things are not simply cut:

- A Cast or a Transpose of a weight is as large as the weight. It is repeated in each segment that reads it, so
  that it is never passed on.
- An If whose branches are too large for one segment, as in a merged decoder, becomes a `Branch`. Each side is cut in
  the same way, and whoever runs the segments reads the condition and takes one side.

A single node is never split, so one huge matrix, or a Loop with huge weights, makes a segment above the budget.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TypeProto, helper

from onnx_fp16.errors import InputError
from onnx_fp16.graph import edit, types, walk
from onnx_fp16.graph.stored import stored_tensors
from onnx_fp16.runtime.feeds import Feed, Outputs
from onnx_fp16.runtime.memory import available_bytes
from onnx_fp16.storage import tensors

_SEGMENT_VARIABLE = "ONNX_FP16_SEGMENT_BYTES"
SEGMENT_BYTES = 512 * 2**20
_SMALLEST_SEGMENT_BYTES = 32 * 2**20
_ONE_PIECE = 1.5  # A model of up to this many budgets is not cut, since each cut costs time.

_REPEATED = ("Cast", "Transpose", "Identity", "DequantizeLinear")
_NUMPY_KINDS = "bool float float16 double string int8 int16 int32 int64 uint8 uint16 uint32 uint64"
_CAN_BE_PASSED = {form.format(kind) for kind in _NUMPY_KINDS.split() for form in ("tensor({})", "seq(tensor({}))")}
_MOST_SIZES = 16  # A Pad has two for each axis.

Outline = tuple[tuple[str, tuple[int | None, ...]], ...]
"""Inputs of a segment, each with a shape."""


@dataclass(frozen=True, eq=False)
class Segment:
    model: ModelProto

    @property
    def reads(self) -> list[str]:
        return [value.name for value in self.model.graph.input]

    def outline(self, feed: Feed) -> Outline:
        """The shapes to declare for this feed: the rank of each tensor, and the length of each vector of sizes.

        Without them, onnxruntime takes a Resize's sizes to be empty, and its optimiser may crash on a Transpose.
        """
        shapes = []
        for declared in self.model.graph.input:
            value = feed.get(declared.name)
            if isinstance(value, np.ndarray) and not declared.type.tensor_type.HasField("shape"):
                may_be_sizes = value.dtype.kind == "i" and value.ndim == 1 and value.size <= _MOST_SIZES
                shapes.append((declared.name, value.shape if may_be_sizes else (None,) * value.ndim))
        return tuple(shapes)

    def model_for(self, outline: Outline) -> ModelProto:
        model, shapes = edit.copy(self.model), dict(outline)
        for value in model.graph.input:
            if value.name in shapes:
                value.type.CopyFrom(helper.make_tensor_type_proto(value.type.tensor_type.elem_type, shapes[value.name]))
        return model


@dataclass(frozen=True)
class Side:
    """A graph that has been cut."""

    stages: list[Segment | Branch]
    results: list[str]


@dataclass(frozen=True)
class Branch:
    condition: str
    when_true: Side
    when_false: Side
    outputs: list[str]

    @property
    def reads(self) -> list[str]:
        sides = (self.when_true, self.when_false)
        inner = [name for side in sides for stage in side.stages for name in stage.reads]
        return [self.condition, *inner, *self.when_true.results, *self.when_false.results]


def cut(model: ModelProto, weightless: Collection[str] = (), growth: float = 1) -> Side | None:
    """None if the model is small enough to run whole. It must be in canonical form.

    The tensors in `weightless` take no memory. Each other one takes `growth` times its size once it is loaded.
    """
    sizes = {
        name: round(growth * tensors.byte_size(stored.tensor))
        for name, stored in stored_tensors(model).items()
        if tensors.is_reference(stored.tensor) and name not in weightless
    }
    total = sum(sizes.values())
    if _SEGMENT_VARIABLE not in os.environ and total <= _ONE_PIECE * _SMALLEST_SEGMENT_BYTES:
        return None
    budget = segment_bytes()
    slack = 1 if _SEGMENT_VARIABLE in os.environ else _ONE_PIECE
    return _Cutter(model, sizes, budget).side(model.graph) if total > slack * budget else None


def segment_bytes() -> int:
    """The most bytes of weights in one segment."""
    given = os.environ.get(_SEGMENT_VARIABLE)
    if given is None:
        return min(SEGMENT_BYTES, max(available_bytes() // 4, _SMALLEST_SEGMENT_BYTES))
    if not given.strip().isdecimal() or not int(given):
        raise InputError(f"{_SEGMENT_VARIABLE} must be a number of bytes, such as 100000000, not {given!r}.")
    return int(given)


def cut_at(model: ModelProto, starts: Collection[str]) -> Side:
    """Segments that begin at the nodes with these first outputs, or as soon after them as is possible.

    An If is opened if it holds such a node.
    """
    return _Cutter(model, {}, budget=1, starts=starts).side(model.graph)


def all_segments(side: Side) -> Iterator[Segment]:
    """In the order of their nodes, with both branches of each If."""
    for stage in side.stages:
        if isinstance(stage, Branch):
            yield from all_segments(stage.when_true)
            yield from all_segments(stage.when_false)
        else:
            yield stage


def run_side(side: Side, feed: Feed, run_segment: Callable[[Segment, Feed], Outputs]) -> Outputs:
    """Run the stages in turn, and hold each value only until its last reader has run."""
    last_use = {name: at for at, stage in enumerate(side.stages) for name in stage.reads}
    last_use |= dict.fromkeys(side.results, len(side.stages))
    values = dict(feed)
    for at, stage in enumerate(side.stages):
        if isinstance(stage, Branch):
            taken = stage.when_true if values[stage.condition].item() else stage.when_false
            returned = run_side(taken, values, run_segment)
            values |= {name: returned[result] for name, result in zip(stage.outputs, taken.results, strict=True)}
        else:
            values |= run_segment(stage, {name: values[name] for name in stage.reads if name in values})
        values = {name: value for name, value in values.items() if last_use.get(name, -1) > at}
    return values


class _Cutter:
    def __init__(self, model: ModelProto, sizes: dict[str, int], budget: int, starts: Collection[str] = ()) -> None:
        self.model, self.sizes, self.budget, self.starts = model, sizes, budget, starts
        self.stored = stored_tensors(model)
        self.types = types.infer_types(model, stored=self.stored)
        self.declared = {value.name: value for value in model.graph.input}
        self.repeated: dict[str, NodeProto] = {}
        """The nodes that are repeated where they are read, by their output."""
        for node in walk.nodes(model.graph):
            is_of_weights = bool(node.input) and all(self.is_weight(name) for name in node.input if name)
            if walk.op(node) == "Constant" or (walk.op(node) in _REPEATED and is_of_weights):
                self.repeated[node.output[0]] = node

    def is_weight(self, value: str) -> bool:
        return value in self.repeated or (value in self.stored and not self.stored[value].overridable)

    def side(self, graph: GraphProto) -> Side:
        nodes = [node for node in graph.node if walk.key(node) not in self.repeated]
        results = [value.name for value in graph.output]
        last_use = {name: at for at, node in enumerate(nodes) for name in walk.reads(node)}
        last_use |= dict.fromkeys(results, len(nodes))

        stages: list[Segment | Branch] = []
        start, held, size = 0, set[str](), 0
        held_back_until = 0  # No cut may part a value that numpy cannot hold from its readers.

        def close(end: int, needed: Sequence[str] = ()) -> None:
            """The segment also returns what is `needed` outside any segment, and is a constant or has a default."""
            also = [name for name in dict.fromkeys(needed) if name in self.stored or name in self.repeated]
            outputs = [name for node in nodes[start:end] for name in node.output if last_use.get(name, -1) >= end]
            if outputs or also:
                stages.append(self.segment(nodes[start:end], [*outputs, *also]))

        is_due = False
        for at, node in enumerate(nodes):
            is_due |= walk.key(node) in self.starts
            needed = self.weights_of(node)
            may_cut = at > held_back_until or at == 0
            if may_cut and self.should_open(node, needed):
                close(at, node.input)
                sides = (self.side(walk.attribute(node, name)) for name in ("then_branch", "else_branch"))
                stages.append(Branch(node.input[0], next(sides), next(sides), list(node.output)))
                start, held, size = at + 1, set(), 0
                continue
            added = self.size(needed - held)
            if may_cut and (is_due or (size and added and size + added > self.budget)):
                close(at)
                start, held, size, added, is_due = at, set(), 0, self.size(needed), False
            held |= needed
            size += added
            for name in node.output:
                if name in last_use and self.types.get(name) not in _CAN_BE_PASSED:
                    held_back_until = max(held_back_until, last_use[name])
        close(len(nodes), results)
        return Side(stages, results)

    def should_open(self, node: NodeProto, weights: set[str]) -> bool:
        if walk.op(node) != "If":
            return False
        inner = (each for body in walk.subgraphs(node) for each in body.node)
        if self.size(weights) <= self.budget and not any(walk.key(each) in self.starts for each in inner):
            return False
        passed = [name for name in (*walk.reads(node), *node.output) if name and not self.is_weight(name)]
        return all(self.types.get(name) in _CAN_BE_PASSED for name in passed)

    def size(self, weights: Iterable[str]) -> int:
        return sum(self.sizes[name] for name in weights)

    def weights_of(self, node: NodeProto) -> set[str]:
        """The big tensors that the node reads, in its subgraphs and through repeated nodes too."""
        found = set()
        for name in (name for each in walk.with_inner_nodes([node]) for name in each.input):
            if name in self.sizes:
                found.add(name)
            elif name in self.repeated:
                found |= self.weights_of(self.repeated[name])
        return found

    def segment(self, nodes: Sequence[NodeProto], outputs: Sequence[str]) -> Segment:
        model = ModelProto(ir_version=max(self.model.ir_version, 4), opset_import=self.model.opset_import)
        graph, defined = model.graph, set()
        graph.name = "segment"

        def provide(name: str) -> None:
            if name in defined:
                return
            defined.add(name)
            if name in self.repeated:
                add(self.repeated[name])
                return
            if stored := self.stored.get(name):
                if stored.sparse:
                    graph.sparse_initializer.append(stored.sparse)
                else:
                    graph.initializer.append(stored.tensor)
            if not self.is_weight(name):
                graph.input.append(self.declared.get(name) or helper.make_value_info(name, self.type_of(name)))

        def add(node: NodeProto) -> None:
            for name in walk.reads(node):
                provide(name)
            graph.node.append(node)
            defined.update(node.output)

        for node in nodes:
            add(node)
        for name in outputs:
            provide(name)
            graph.output.add(name=name)
        return Segment(model)

    def type_of(self, value: str) -> TypeProto:
        return types.parse(self.types[value])
