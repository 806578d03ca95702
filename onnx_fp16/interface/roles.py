"""Works out what each input is for.

The user's word comes first. Then comes the graph, which may leave a choice: ids and positions are both looked up in a
table. Whole words of the name decide only what the graph leaves open.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum

import numpy as np
from onnx import ValueInfoProto

from onnx_fp16.config import by_glob
from onnx_fp16.errors import InputError
from onnx_fp16.graph.flow import Flow
from onnx_fp16.graph.io import has_word, words
from onnx_fp16.graph.shapes import Shape, declared_shape
from onnx_fp16.graph.types import numpy_type
from onnx_fp16.interface import uses

_LONG_WINDOW = 64  # Only a waveform has so many points under one filter.


class Role(Enum):
    """The values are the words of `--input-role`. The last three roles are only ever found."""

    MASK = "mask"
    POSITIONS = "positions"
    LENGTH = "length"
    IDS = "ids"
    IMAGE = "image"
    AUDIO = "audio"
    STATE = "state"
    DATA = "data"
    CACHE = "cache"
    OFFSETS = "offsets"
    CHOICE = "choice"


_NEEDS = {
    Role.MASK: ("biuf", 1),
    Role.POSITIONS: ("iu", 1),
    Role.LENGTH: ("iu", 0),
    Role.IDS: ("iu", 0),
    Role.IMAGE: ("iuf", 2),
    Role.AUDIO: ("iuf", 1),
    Role.STATE: ("iuf", 0),
}
"""The kinds of number, as numpy spells them, and the least rank that an input must have for a role."""


@dataclass(frozen=True)
class Input:
    name: str
    dtype: np.dtype
    shape: Shape
    role: Role = Role.DATA
    is_declared: bool = False
    """Whether the role is the user's, and no guess."""
    is_sequence: bool = False
    rows: int = 0
    """Of the table that ids are looked up in."""
    pad_id: int | None = None
    """For ids that the graph makes its own mask from, the id that it leaves out."""
    choices: tuple[int, ...] = ()
    """The constants that the graph compares it with."""
    compared_range: tuple[float, float, float] | None = None
    """For a float, the least, the middle and the greatest stored value that the graph compares it with."""
    hints: dict[int, int] = field(default_factory=dict)
    """Sizes of dynamic axes that a weight dictates."""
    full_scale: float | None = None
    """The largest value that the graph expects, such as 255, if it shows one."""
    window: int = 0
    """The length of the longest window that slides along its last axis, as in a Conv or an STFT."""

    def is_dynamic(self, axis: int) -> bool:
        return axis < len(self.shape) and not isinstance(self.shape[axis], int)

    @property
    def is_data(self) -> bool:
        """Whether it brings values to compute on, and does not just describe another input."""
        return self.role in (Role.DATA, Role.IMAGE, Role.AUDIO, Role.STATE)

    @property
    def is_setting(self) -> bool:
        """Whether it is a few numbers, such as a speed or a temperature, and not data."""
        sizes = [size for size in self.shape if isinstance(size, int)]
        return len(sizes) == len(self.shape) < 2 and math.prod(sizes) <= 4

    @property
    def is_embedding(self) -> bool:
        """Whether another model computes it, and so sets its level."""
        is_hidden_state = has_word(self.name, "hidden") and has_word(self.name, "state", "states")
        is_named = is_hidden_state or has_word(self.name, "embed", "embeds", "embedding", "embeddings", "style")
        return is_named and not self.is_declared

    def image_axes(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The axes of height and width in an array of this shape, if it holds grey or colour images."""
        if self.is_declared:
            last = len(shape) - (2 if len(shape) > 2 and shape[-1] <= 4 else 1)  # A few channels may come last.
            return (last - 1, last) if self.role is Role.IMAGE else ()
        if len(shape) == 4 and shape[1] in (1, 3) and min(shape[2:]) >= 8:
            return (2, 3)
        if len(shape) == 4 and shape[3] in (1, 3) and min(shape[1:3]) >= 8:
            return (1, 2)
        return ()


def describe_input(flow: Flow, value: ValueInfoProto, cached: Collection[str], declared: Mapping[str, str]) -> Input:
    """`cached` names the inputs of a key-value cache, and `declared` holds the user's roles by glob."""
    name, spelled, inner = value.name, flow.types[value.name], value.type
    while inner.WhichOneof("value") in ("optional_type", "sequence_type"):
        inner = getattr(inner, str(inner.WhichOneof("value"))).elem_type
    dtype, shape = numpy_type(spelled), declared_shape(inner)
    if shape is None:
        shape = (None, None)
    spec = Input(
        name,
        dtype,
        shape,
        is_sequence="seq(" in spelled,
        rows=uses.table_rows(flow, name) if dtype.kind in "iu" else 0,
        choices=uses.compared_constants(flow, name) if dtype.kind in "iu" else (),
        compared_range=uses.compared_range(flow, name) if dtype.kind == "f" else None,
        hints=uses.dictated_sizes(flow, name, len(shape)),
        full_scale=uses.full_scale(flow, name),
        window=uses.longest_window(flow, name),
    )
    role = _declared_role(spec, declared)
    if name in cached and role in (None, Role.STATE):
        return replace(spec, role=Role.CACHE)
    spec = replace(spec, role=role or _guessed_role(flow, spec), is_declared=role is not None)
    return replace(spec, pad_id=uses.pad_id(flow, name)) if spec.role is Role.IDS else spec


def _declared_role(spec: Input, declared: Mapping[str, str]) -> Role | None:
    word = by_glob(declared, spec.name)
    if word is None:
        return None
    kinds, least_rank = _NEEDS.get(Role(word), (spec.dtype.kind, 0))
    if spec.dtype.kind not in kinds or len(spec.shape) < least_rank:
        raise InputError(
            f"--input-role: {spec.name!r} is {spec.dtype.name} of rank {len(spec.shape)}, which cannot be {word!r}."
        )
    return Role(word)


def _guessed_role(flow: Flow, spec: Input) -> Role:
    named, shown = _role_by_name(spec), _roles_by_graph(flow, spec)
    if shown:
        return named if named in shown else shown[0]
    if named is Role.DATA and spec.choices and all(size == 1 for size in spec.shape):
        return Role.CHOICE
    return named


def _roles_by_graph(flow: Flow, spec: Input) -> tuple[Role, ...]:
    """The roles that fit what the graph does with the input, the likeliest first. Empty if it shows nothing."""
    is_integer, rank = spec.dtype.kind in "iu", len(spec.shape)
    if spec.rows:
        return Role.IDS, Role.POSITIONS
    if spec.window >= _LONG_WINDOW and _is_one_track(spec):
        return (Role.AUDIO,)
    if uses.meets_weights(flow, spec.name):
        return Role.DATA, Role.AUDIO
    if is_integer and uses.bounds_a_sequence(flow, spec.name):
        return (Role.LENGTH, Role.POSITIONS, Role.OFFSETS) if rank < 2 else (Role.DATA, Role.LENGTH, Role.POSITIONS)
    if is_integer and rank > 1 and uses.becomes_an_angle(flow, spec.name):
        return (Role.POSITIONS,)
    if spec.dtype.kind in "biu" and rank > 1 and uses.switches_scores_off(flow, spec.name):
        return Role.MASK, Role.IDS
    return ()


def _role_by_name(spec: Input) -> Role:
    name, is_integer = spec.name, spec.dtype.kind in "iu"
    if has_word(name, "mask", "masks") and spec.shape:
        return Role.MASK
    if is_integer and has_word(name, "position", "positions") and spec.shape:
        return Role.POSITIONS
    if is_integer and (words(name)[-2:] == ["input", "ids"] or words(name)[-1:] == ["tokens"]):
        return Role.IDS
    if is_integer and has_word(name, "len", "lens", "length", "lengths", "seqlen", "seqlens"):
        return Role.LENGTH
    if is_integer and has_word(name, "offset", "offsets") and len(spec.shape) == 1:
        return Role.OFFSETS
    is_sound = has_word(name, "audio", "wav", "wavs", "wave", "waveform", "waveforms", "speech", "pcm")
    return Role.AUDIO if (is_sound or words(name) == ["input", "values"]) and _is_one_track(spec) else Role.DATA


def _is_one_track(spec: Input) -> bool:
    """Whether it has the shape of a waveform, in mono or stereo."""
    fits = len(spec.shape) in (1, 2) or (len(spec.shape) == 3 and spec.shape[1] in (1, 2))
    return fits and not spec.is_setting and spec.dtype.kind in "iuf"
