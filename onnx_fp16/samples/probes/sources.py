"""What probes are made from: the samples, and a budget."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

import numpy as np

from onnx_fp16.graph.flow import Flow
from onnx_fp16.interface import Interface
from onnx_fp16.interface.roles import Input, Role
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples.cost import Cost, cost_of
from onnx_fp16.samples.on_disk import OnDisk
from onnx_fp16.targets import HalfType

# In nominal seconds.
_LEAST_BUDGET = 0.1
_WORTH_ONE_ROW = 0.02  # A cheaper sample keeps its whole batch, whose error varies less by chance.


class Sources:
    def __init__(
        self, flow: Flow, half: HalfType, interface: Interface, samples: Sequence[OnDisk], states: Collection[str]
    ) -> None:
        self.flow, self.half, self.interface, self.inputs = flow, half, interface, interface.inputs
        self.samples = sorted(samples, key=self._size)
        """The smallest first."""
        given = [spec for spec in self.inputs if all(spec.name in sample.shapes for sample in samples)]
        self.changeable = [spec for spec in given if spec.name not in states]

    @cached_property
    def budget(self) -> float:
        """The nominal seconds that are left for probes."""
        return max(sum(self.seconds(sample) for sample in self.samples), _LEAST_BUDGET)

    def seconds(self, sample: OnDisk, growth: float = 1) -> float:
        """For a run on the sample, with `growth` times as many positions in each row."""
        ratio = self._size(sample) / self._size(self.samples[0])
        return self._cost.fixed + ratio * (self._cost.at(growth) - self._cost.fixed)

    def seconds_of_part(self, sample: OnDisk, growth: float = 1) -> float:
        """The same for the first of its `parts`."""
        return self._cost.fixed + (self.seconds(sample, growth) - self._cost.fixed) / self._rows_saved(sample)

    def parts(self, sample: OnDisk) -> Iterator[Feed]:
        """The sample's first row if that saves time, and then all of it, in case the model refuses one row."""
        feed = sample.load()
        if self._rows_saved(sample) > 1:
            yield feed | {name: feed[name][:1] for name in self.interface.batched(sample.shapes)[0]}
        yield feed

    def with_role(self, role: Role) -> list[Input]:
        return [spec for spec in self.changeable if spec.role is role]

    def values(self, spec: Input) -> Iterator[np.ndarray]:
        return (sample.load_one(spec.name) for sample in self.samples)

    @cached_property
    def _cost(self) -> Cost:
        return cost_of(self.flow, self.half, self.samples[0].shapes)

    def _size(self, sample: OnDisk) -> int:
        """The elements that the work grows with. A cache adds little."""
        names = [
            spec.name for spec in self.inputs if (spec.role is Role.IDS or spec.is_data) and spec.name in sample.shapes
        ]
        return max(sum(math.prod(sample.shapes[name]) for name in names), 1)

    def _rows_saved(self, sample: OnDisk) -> int:
        if self.seconds(sample) - self._cost.fixed < _WORTH_ONE_ROW:
            return 1
        return self.interface.batched(sample.shapes)[1]
