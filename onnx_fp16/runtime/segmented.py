"""Runs a model whole if it is small, and otherwise segment by segment."""

from __future__ import annotations

from collections.abc import Collection
from typing import Self

from onnx import ModelProto

from onnx_fp16.errors import RunError
from onnx_fp16.graph.interface import required_inputs
from onnx_fp16.runtime.executor import Executor, Session
from onnx_fp16.runtime.feeds import Feed, Outputs
from onnx_fp16.runtime.portable import Portable, portable
from onnx_fp16.runtime.segments import Branch, Outline, Segment, Side, cut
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


class SegmentedSession:
    """Stands in for a `Session`. Each run loads one segment after the other, and closes it before the next."""

    cpu_nodes = None
    is_alive = True

    def __init__(self, model: ModelProto, side: Side, executor: Executor, scratch: Scratch) -> None:
        self._side, self._executor, self._scratch = side, executor, scratch
        self._required = [value.name for value in required_inputs(model) if value.type.HasField("tensor_type")]
        self._portables: dict[tuple[int, Outline], Portable] = {}

    def run(self, feed: Feed, names: list[str] | None = None, time_limit: float | None = None) -> Outputs:
        if missing := [name for name in self._required if name not in feed]:
            raise RunError(f"the input {missing[0]!r} is missing")
        results = self._run_side(self._side, dict(feed), time_limit)
        return {name: results[name] for name in names or self._side.results}

    def _run_side(self, side: Side, values: Feed, time_limit: float | None) -> Outputs:
        last_use = {name: at for at, stage in enumerate(side.stages) for name in stage.reads}
        last_use |= dict.fromkeys(side.results, len(side.stages))
        for at, stage in enumerate(side.stages):
            if isinstance(stage, Branch):
                taken = stage.when_true if values[stage.condition].item() else stage.when_false
                returned = self._run_side(taken, dict(values), time_limit)
                values |= {name: returned[result] for name, result in zip(stage.outputs, taken.results, strict=True)}
            else:
                feed = {name: values[name] for name in stage.reads if name in values}
                with self._executor.open(self._portable(stage, stage.outline(feed))) as session:
                    values |= session.run(feed, None, time_limit)
            values = {name: value for name, value in values.items() if last_use.get(name, -1) > at}
        return values

    def _portable(self, segment: Segment, outline: Outline) -> Portable:
        key = (id(segment), outline)
        if key not in self._portables:
            self._portables[key] = portable(segment.model_for(outline), self._scratch)
        return self._portables[key]

    def close(self) -> None:
        """Between runs nothing is loaded."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
