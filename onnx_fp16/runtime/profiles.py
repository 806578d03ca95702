"""The ranges of shapes that a TensorRT engine is built for, which it calls an optimisation profile."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from onnx_fp16.errors import RunError
from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.graph.operators import LOOKUPS, SIZES
from onnx_fp16.graph.shapes import declared_shape
from onnx_fp16.graph.types import is_integer
from onnx_fp16.runtime.feeds import Feed, RunModel

_MOST_SIZES = 16  # A longer tensor of integers is data, and not a shape.
_SIZE_INPUTS = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "TopK", "Pad", "Split", "OneHot"), (1,)),
    **{"ConstantOfShape": (0,), "Range": (0, 1, 2), "Resize": (3,), "Slice": (1, 2, 4)},
}
"""The inputs whose values decide the shape of the result."""

Bounds = list[list[int]]
"""The least, the typical and the greatest."""


@dataclass(frozen=True)
class Profile:
    shapes: dict[str, Bounds]
    values: dict[str, Bounds]
    """For small integer inputs, which the model may use as sizes."""


_Seen = tuple[dict[str, list[int]], dict[str, list[int]]]
"""Of one feed: its shapes, and its small integers."""


def profiles_of(samples: Iterable[Feed], others: Iterable[Feed]) -> list[Profile]:
    """One that spans all the feeds, one that spans the samples, and one of the first sample alone.

    The later ones are for axes that depend on each other, whose least sizes taken one by one may not fit together.
    """
    own, more = list(map(_seen, samples)), list(map(_seen, others))
    typical = sorted(own, key=lambda seen: sum(map(sum, seen[0].values())))[len(own) // 2]
    found = []
    for some, middle in ((own + more, typical), (own, typical), (own[:1], own[0])):
        profile = Profile(*(_bounds([seen[part] for seen in some], middle[part]) for part in (0, 1)))
        found += [] if profile in found else [profile]
    return found


def _seen(feed: Feed) -> _Seen:
    arrays = {name: value for name, value in feed.items() if isinstance(value, np.ndarray)}
    small = {name for name, value in arrays.items() if value.dtype.kind in "iub" and value.size <= _MOST_SIZES}
    shapes = {name: list(value.shape) for name, value in arrays.items()}
    return shapes, {name: arrays[name].astype(np.int64).ravel().tolist() for name in small}


def _bounds(by_feed: Sequence[dict[str, list[int]]], typical: dict[str, list[int]]) -> dict[str, Bounds]:
    """The typical figures all come from one feed, so that they fit together."""
    bounds = {}
    for name, own in typical.items():
        table = np.array([found[name] for found in by_feed if name in found and len(found[name]) == len(own)], np.int64)
        bounds[name] = [table.min(axis=0).tolist(), own, table.max(axis=0).tolist()]
    return bounds


def smallest_feed(flow: Flow, feed: Feed, run: RunModel) -> Feed:
    """The feed with each free axis in turn cut to the first of 1, 2, 4 and so on that the model takes."""
    together: dict[object, list[tuple[str, int]]] = defaultdict(list)
    for value in flow.model.graph.input:
        for axis, size in enumerate(
            declared_shape(value) or () if isinstance(feed.get(value.name), np.ndarray) else ()
        ):
            if not isinstance(size, int):  # Axes of one position and length as a rule belong together.
                together[axis, feed[value.name].shape[axis]].append((value.name, axis))
    for places in together.values():
        length = feed[places[0][0]].shape[places[0][1]]
        for size in (2**power for power in range(max(length - 1, 0).bit_length())):
            shorter = feed | {name: feed[name].take(range(size), axis) for name, axis in places}
            try:
                run(shorter)
            except RunError:
                continue
            feed = shorter
            break
    return feed


def size_inputs(flow: Flow) -> list[str]:
    """The inputs whose values are sizes. In a profile, their values take the place of their shape."""

    def computes_sizes(step: Step) -> bool:
        return step.op not in SIZES and (
            is_integer(flow.types.get(step.key)) or step.op in LOOKUPS or step.op == "Cast"
        )

    sizes = [step.inputs[at] for step in flow.steps for at in _SIZE_INPUTS.get(step.op, ()) if at < len(step.inputs)]
    reached = {*sizes, *(name for step in flow.upstream(sizes, computes_sizes) for name in step.data)}
    return [
        value.name
        for value in flow.model.graph.input
        if value.name in reached & flow.inputs and is_integer(flow.types.get(value.name))
    ]
