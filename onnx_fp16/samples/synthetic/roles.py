"""Works out what each input is for, from how the graph uses it and from its name."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np
from onnx import ValueInfoProto

from onnx_fp16.graph.flow import Flow
from onnx_fp16.graph.interface import cache_pairs, required_inputs
from onnx_fp16.graph.shapes import Shape, declared_shape
from onnx_fp16.graph.types import numpy_type
from onnx_fp16.samples.synthetic import demands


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
    full_scale: float | None = None
    """The largest value that the graph expects, such as 255, if it shows one."""
    window: int = 0
    """The length of the longest window that slides along its last axis, as in a Conv or an STFT."""

    def is_dynamic(self, axis: int) -> bool:
        return axis < len(self.shape) and not isinstance(self.shape[axis], int)

    @property
    def is_setting(self) -> bool:
        """Whether it is a few numbers, such as a speed or a temperature, and not data."""
        sizes = [size for size in self.shape if isinstance(size, int)]
        return len(sizes) == len(self.shape) < 2 and math.prod(sizes) <= 4

    @property
    def is_embedding(self) -> bool:
        """Whether another model computes it, and so sets its level."""
        return any(word in self.name.lower() for word in ("hidden_state", "embed", "style"))


def describe_inputs(flow: Flow) -> list[Input]:
    inputs = [value for value in required_inputs(flow.model) if "map(" not in flow.types[value.name]]
    cached = cache_pairs((value.name for value in inputs), flow.outputs)
    return [_describe(flow, value, value.name in cached) for value in inputs]


def image_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The axes of height and width. Empty unless the shape is that of grey or colour images."""
    if len(shape) == 4 and shape[1] in (1, 3) and min(shape[2:]) >= 8:
        return (2, 3)
    if len(shape) == 4 and shape[3] in (1, 3) and min(shape[1:3]) >= 8:
        return (1, 2)
    return ()


def _describe(flow: Flow, value: ValueInfoProto, is_cached: bool) -> Input:
    name, spelled, declared = value.name, flow.types[value.name], value.type
    while declared.WhichOneof("value") in ("optional_type", "sequence_type"):
        declared = getattr(declared, str(declared.WhichOneof("value"))).elem_type
    dtype, shape = numpy_type(spelled), declared_shape(declared)
    if shape is None:
        shape = (None, None)

    rows, choices = 0, tuple[int, ...]()
    if dtype.kind in "iu":
        rows, choices = demands.table_rows(flow, name), demands.compared_constants(flow, name)
    role = Role.CACHE if is_cached else _role(name.lower(), dtype, shape, rows, choices)
    hints, window = demands.dictated_sizes(flow, name, len(shape)), demands.longest_window(flow, name)
    return Input(
        name, dtype, shape, role, "seq(" in spelled, rows, choices, hints, demands.full_scale(flow, name), window
    )


def _role(name: str, dtype: np.dtype, shape: Shape, rows: int, choices: tuple[int, ...]) -> Role:
    if "mask" in name and shape:
        return Role.MASK
    if dtype.kind not in "iu":
        return Role.OTHER
    if "position" in name and shape:
        return Role.POSITIONS
    if rows or name.endswith(("input_ids", "tokens")):
        return Role.IDS
    if "len" in name:
        return Role.LENGTHS
    if "offset" in name and len(shape) == 1:
        return Role.OFFSETS
    if choices and all(size == 1 for size in shape):
        return Role.CHOICE
    return Role.OTHER
