"""Works out what each input is for, from how the graph uses it and from its name."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np
from onnx import ValueInfoProto

from onnx_fp16.graph import walk
from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.graph.interface import cache_pairs, required_inputs
from onnx_fp16.graph.operators import MOVES
from onnx_fp16.graph.shapes import Shape, declared_shape
from onnx_fp16.graph.types import numpy_type


class Role(Enum):
    IDS = auto()
    MASK = auto()
    POSITIONS = auto()
    LENGTHS = auto()
    OFFSETS = auto()
    CACHE = auto()
    CHOICE = auto()
    OTHER = auto()


@dataclass(frozen=True)
class Input:
    name: str
    dtype: np.dtype
    shape: Shape
    role: Role
    is_sequence: bool = False
    rows: int = 0
    """Of the table that ids are looked up in."""
    choices: tuple[int, ...] = ()
    """The constants that the graph compares it with."""
    hints: dict[int, int] = field(default_factory=dict)
    """Sizes of dynamic axes that a weight dictates."""


def describe_inputs(flow: Flow) -> list[Input]:
    inputs = [value for value in required_inputs(flow.model) if "map(" not in flow.types[value.name]]
    cached = cache_pairs((value.name for value in inputs), flow.outputs)
    return [_describe(flow, value, value.name in cached) for value in inputs]


def _describe(flow: Flow, value: ValueInfoProto, cached: bool) -> Input:
    name, spelled, declared = value.name, flow.types[value.name], value.type
    while container := {"optional_type", "sequence_type"}.intersection([declared.WhichOneof("value")]):
        declared = getattr(declared, container.pop()).elem_type
    dtype, shape = numpy_type(spelled), declared_shape(declared)
    shape = (None, None) if shape is None else shape
    word, integer = name.lower(), dtype.kind in "iu"
    moved = flow.downstream([name], lambda step, read: (step.op in MOVES or step.op == "Cast") and read in step.data)
    values = [name, *(output for step in moved for output in step.outputs)] if integer else []
    uses = [(step, read) for read in values for step in flow.readers.get(read, ())]
    rows = min(filter(None, (_table_rows(flow, *use) for use in uses)), default=0)
    compared = (flow.scalar(other) for step, _ in uses if step.op == "Equal" for other in step.inputs)
    choices = tuple(dict.fromkeys(int(found) for found in compared if found is not None))
    role = Role.OTHER
    for candidate, fits in (
        (Role.CACHE, cached),
        (Role.MASK, "mask" in word and bool(shape)),
        (Role.POSITIONS, integer and "position" in word and bool(shape)),
        (Role.IDS, rows or (integer and word.endswith(("input_ids", "tokens")))),
        (Role.LENGTHS, integer and "len" in word),
        (Role.OFFSETS, integer and "offset" in word and len(shape) == 1),
        (Role.CHOICE, choices and all(size == 1 for size in shape)),
    ):
        if fits:
            role = candidate
            break
    return Input(name, dtype, shape, role, "seq(" in spelled, rows, choices, _hints(flow, name, len(shape)))


def _table_rows(flow: Flow, step: Step, indices: str) -> int:
    if step.node.op_type == "EmbedLayerNormalization" and indices in step.inputs[:2]:
        table, axis = step.inputs[2 if indices == step.inputs[0] else 4], 0
    elif step.node.op_type in ("Gather", "GatherBlockQuantized") and indices == step.inputs[1]:
        table, axis = step.inputs[0], walk.attribute(step.node, "axis", 0)
    else:
        return 0
    while table in flow.producer and flow.producer[table].op in ("Identity", "Cast", "DequantizeLinear"):
        table = flow.producer[table].inputs[0]
    dims = flow.stored[table].dims if table in flow.stored else []
    return dims[axis] if -len(dims) <= axis < len(dims) else 0


def _hints(flow: Flow, name: str, rank: int) -> dict[int, int]:
    for step in flow.readers.get(name, ()):
        dims = flow.stored[step.inputs[1]].dims if step.inputs[1:] and step.inputs[1] in flow.stored else []
        if step.op == "Conv" and len(dims) > 2:
            return {1: dims[1] * walk.attribute(step.node, "group", 1)}
        if step.op in ("MatMul", "Gemm") and len(dims) == 2:
            return {rank - 1: dims[bool(walk.attribute(step.node, "transB"))]}
    return {}
