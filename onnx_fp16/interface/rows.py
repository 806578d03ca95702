"""Finds the rows of a model's outputs: the indices of an axis along which examples do not affect each other.

The fp32 model is run once more, with other data in the first row of a batch. An output has rows along an axis if
nothing changes at that axis' other indices. It does not matter whether the axis is dynamic or what it is called.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnx_fp16.errors import RunError
from onnx_fp16.interface import Interface
from onnx_fp16.interface.padding import Example, changes
from onnx_fp16.runtime.feeds import Feed, Outputs, RunModel, arrays

Shapes = Mapping[str, tuple[int, ...]]

_MOST_TRIES = 2  # In one batch, an axis may have the batch's size by chance.


@dataclass(frozen=True)
class Rows:
    """Those of one sample. An output without an axis here is one row."""

    count: int = 1
    input_axes: Mapping[str, int] = field(default_factory=dict)
    output_axes: Mapping[str, int] = field(default_factory=dict)

    def take(self, feed: Feed, indices: Sequence[int]) -> Feed:
        return feed | {name: feed[name].take(indices, axis) for name, axis in self.input_axes.items()}


class RowFinder:
    def __init__(self, interface: Interface, run: RunModel, samples: Sequence[tuple[Shapes, Example]]) -> None:
        """Each sample comes with the shapes of its feed."""
        self._interface = interface
        self._output_axes: dict[str, int] = {}
        batches = [(batch, sample) for shapes, sample in samples if (batch := self._batch(shapes)).count > 1]
        for batch, (load_feed, load_outputs) in sorted(batches, key=lambda each: each[0].count)[:_MOST_TRIES]:
            self._output_axes = _independent_axes(batch, load_feed(), load_outputs(), run)
            if self._output_axes:
                break

    def rows(self, feed: Shapes, outputs: Outputs) -> Rows:
        batch = self._batch(feed)
        axes = {
            name: axis
            for name, axis in self._output_axes.items()
            if name in outputs and _shape(outputs[name])[axis : axis + 1] == (batch.count,)
        }
        return Rows(batch.count, batch.input_axes, axes) if axes and batch.count else Rows()

    def _batch(self, shapes: Shapes) -> Rows:
        """The rows that a feed seems to have."""
        interface, main = self._interface, self._interface.main
        axis = interface.batch_axis(main) if main else None
        if main is None or axis is None or len(shapes.get(main.name, ())) <= axis:
            return Rows()
        count, axes = shapes[main.name][axis], {}
        for name, spec in interface.tensors.items():
            fitting = [
                at
                for at, size in enumerate(shapes.get(name, ()))
                if size == count and (spec.is_dynamic(at) or not main.is_dynamic(axis))
            ]
            if fitting:
                axes[name] = min(fitting, key=lambda at: at != interface.batch_axis(spec))
        return Rows(count, axes)


def _independent_axes(batch: Rows, feed: Feed, before: Outputs, run: RunModel) -> dict[str, int]:
    def differs_from_the_first(row: int) -> bool:
        own, first = batch.take(feed, [row]), batch.take(feed, [0])
        return not all(np.array_equal(own[name], first[name]) for name in batch.input_axes)

    other = next(filter(differs_from_the_first, range(batch.count - 1, 0, -1)), None)
    if other is None:  # Copies of one row show nothing.
        return {}
    try:
        after = run(batch.take(feed, [other, *range(1, batch.count)]))
    except RunError:
        return {}
    found = {}
    for name, value in before.items():
        shape = _shape(value)
        if not shape or shape != _shape(after[name]):
            continue
        (old,), (new,) = arrays(value), arrays(after[name])
        for axis in (axis for axis, size in enumerate(shape) if size == batch.count):
            other_rows = (np.arange(batch.count) > 0).reshape(-1, *[1] * (len(shape) - axis - 1))
            if not changes(old, new, other_rows):
                found[name] = axis
                break
    return found


def _shape(output: object) -> tuple[int, ...]:
    """Empty unless the output is one tensor, or a sequence of maps, which is one table."""
    tensors = list(arrays(output))
    return tensors[0].shape if len(tensors) == 1 else ()
