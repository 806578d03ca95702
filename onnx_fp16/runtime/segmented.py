"""Runs a model whole if it is small, and otherwise segment by segment."""

from __future__ import annotations

from collections.abc import Collection

from onnx import ModelProto

from onnx_fp16.errors import RunError
from onnx_fp16.graph.io import required_inputs
from onnx_fp16.runtime.executor import Closing, Executor, Session
from onnx_fp16.runtime.feeds import Feed, Outputs
from onnx_fp16.runtime.portable import Portable, portable
from onnx_fp16.runtime.segments import Outline, Segment, Side, cut, run_side
from onnx_fp16.storage.scratch import Scratch


class Program:
    """A model that is ready to be opened, as often as need be."""

    def __init__(
        self, model: ModelProto, executor: Executor, scratch: Scratch, weightless: Collection[str] = ()
    ) -> None:
        """The tensors in `weightless` take no memory. A GPU always gets the whole model, as it will when deployed."""
        self._executor, self._scratch, self._model = executor, scratch, model
        self._side = cut(model, weightless) if executor.provider == "cpu" else None
        self._whole = None if self._side else portable(model, scratch)

    def open(self) -> Session | SegmentedSession:
        if self._whole:
            return self._executor.open(self._whole)
        assert self._side
        return SegmentedSession(self._model, self._side, self._executor, self._scratch)


class SegmentedSession(Closing):
    """It is used as a `Session` is. Each run loads one segment after the other, and closes it before the next."""

    cpu_nodes = None
    is_alive = True

    def __init__(self, model: ModelProto, side: Side, executor: Executor, scratch: Scratch) -> None:
        self._side, self._executor, self._scratch = side, executor, scratch
        self._required = [value.name for value in required_inputs(model) if value.type.HasField("tensor_type")]
        self._portables: dict[tuple[Segment, Outline], Portable] = {}

    def run(self, feed: Feed, names: list[str] | None = None, time_limit: float | None = None) -> Outputs:
        if missing := [name for name in self._required if name not in feed]:
            raise RunError(f"the input {missing[0]!r} is missing")

        def run_segment(segment: Segment, own: Feed) -> Outputs:
            key = (segment, segment.outline(own))
            if key not in self._portables:
                self._portables[key] = portable(segment.model_for(key[1]), self._scratch)
            with self._executor.open(self._portables[key]) as session:
                return session.run(own, None, time_limit)

        results = run_side(self._side, feed, run_segment)
        return {name: results[name] for name in names or self._side.results}

    def close(self) -> None:
        """Between runs nothing is loaded."""
