"""Runs a model whole if it is small, and otherwise segment by segment."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from onnx import ModelProto

from onnx_fp16.errors import RunError
from onnx_fp16.graph import walk
from onnx_fp16.graph.io import required_inputs
from onnx_fp16.graph.operators import SIZES
from onnx_fp16.runtime.executor import Closing, Executor, Session
from onnx_fp16.runtime.feeds import Feed, Outputs, RunModel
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
        self._side, self._scratch = side, scratch
        self._executor = replace(executor, packs_weights=False)  # No segment stays loaded for long enough to gain.
        self._required = [value.name for value in required_inputs(model) if value.type.HasField("tensor_type")]
        self._portables: dict[tuple[Segment, Outline], Portable] = {}

    def run(self, feed: Feed, names: list[str] | None = None, time_limit: float | None = None) -> Outputs:
        self._refuse_missing(feed)

        def run_segment(segment: Segment, own: Feed) -> Outputs:
            with self._open(segment, segment.outline(own)) as session:
                return session.run(own, None, time_limit)

        results = run_side(self._side, feed, run_segment)
        return {name: results[name] for name in names or self._side.results}

    def run_together(self, feeds: Sequence[Feed], states: Mapping[str, str], names: list[str] | None) -> list[Outputs]:
        """Each segment is loaded once for all the feeds. Each feed but the first gets its `states` from the one before.

        It must already have arrays of their shapes, for a segment that needs a state's size before its value is known.
        """
        names, segments = names or self._side.results, [each for each in self._side.stages if isinstance(each, Segment)]
        if len(segments) < len(self._side.stages) or not _can_be_chained(segments, states):
            return run_in_turn(self.run, feeds, states, names)
        last_use = {name: at for at, segment in enumerate(segments) for name in segment.reads}
        last_use |= dict.fromkeys(names, len(segments))
        values = [dict(feed) for feed in feeds]
        for feed in feeds:
            self._refuse_missing(feed)
        for at, segment in enumerate(segments):
            with ExitStack() as loaded:
                outline, carried = None, dict[str, Any]()
                for number, own in enumerate(values):
                    feed = {name: own[name] for name in segment.reads if name in own}
                    feed |= {name: each.astype(feed[name].dtype) for name, each in carried.items() if name in feed}
                    if outline != (outline := segment.outline(feed)):
                        loaded.close()
                        session = loaded.enter_context(self._open(segment, outline))
                    outputs = session.run(feed)
                    carried = {given: outputs[returned] for given, returned in states.items() if returned in outputs}
                    values[number] = {
                        name: each for name, each in (own | outputs).items() if last_use.get(name, -1) > at
                    }
        return [{name: own[name] for name in names} for own in values]

    def _refuse_missing(self, feed: Feed) -> None:
        if missing := [name for name in self._required if name not in feed]:
            raise RunError(f"the input {missing[0]!r} is missing")

    def _open(self, segment: Segment, outline: Outline) -> Session:
        if (segment, outline) not in self._portables:
            self._portables[segment, outline] = portable(segment.model_for(outline), self._scratch)
        return self._executor.open(self._portables[segment, outline])

    def close(self) -> None:
        """Between runs nothing is loaded."""


def run_in_turn(run: RunModel, feeds: Sequence[Feed], states: Mapping[str, str], names: list[str]) -> list[Outputs]:
    results, carried = [], dict[str, Any]()
    for feed in feeds:
        outputs = run(feed | carried)
        # A merged decoder returns the encoder's cache only once.
        carried |= {
            given: outputs[name].astype(feed[given].dtype) for given, name in states.items() if outputs[name].size
        }
        results.append({name: outputs[name] for name in names})
    return results


def _can_be_chained(segments: Sequence[Segment], states: Mapping[str, str]) -> bool:
    """Whether only the segment that returns a state anew reads more of it than its size."""
    for segment in segments:
        returned = {value.name for value in segment.model.graph.output}
        read = {name for node in segment.model.graph.node if walk.op(node) not in SIZES for name in walk.reads(node)}
        if any(states[name] not in returned for name in read & states.keys()):
            return False
    return True
