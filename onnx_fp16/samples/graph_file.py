"""An fp32 ONNX file: what it takes, and what it gives on the CPU."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path

import numpy as np
from onnx import ValueInfoProto

from onnx_fp16.errors import InputError, RunError
from onnx_fp16.graph.canonical import canonicalise
from onnx_fp16.graph.flow import Flow
from onnx_fp16.graph.io import required_inputs
from onnx_fp16.interface import Interface
from onnx_fp16.interface.conform import conform
from onnx_fp16.runtime.executor import Closing, Executor, Session
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.runtime.groups import run_in_groups
from onnx_fp16.runtime.loading import is_large
from onnx_fp16.runtime.portable import portable
from onnx_fp16.runtime.segmented import Program, SegmentedSession
from onnx_fp16.storage.reader import load
from onnx_fp16.storage.scratch import scratch_space


class GraphFile(Closing):
    """Its session starts with the first `run`, and lasts until `close`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with scratch_space() as scratch:
            self._loaded = load(path, scratch)
        self._model, self._held = self._loaded.model, ExitStack()
        self._declared = {value.name: value for value in required_inputs(self._model)}
        self._session: Session | SegmentedSession | None = None
        self.inputs = list(self._declared)
        self.outputs = [value.name for value in self._model.graph.output]

    @cached_property
    def interface(self) -> Interface:
        return Interface(Flow(canonicalise(self._loaded).model))

    def shape(self, name: str) -> list[int | str]:
        """An input's sizes, with a name, perhaps empty, for each dynamic one."""
        return [dim.dim_value or dim.dim_param for dim in self._declared[name].type.tensor_type.shape.dim]

    def takes(self, values: Mapping[str, np.ndarray]) -> bool:
        return all(name in values for name in self.inputs)

    def feed(self, values: Mapping[str, np.ndarray]) -> Feed:
        """Its inputs out of `values`, in the types that it declares."""
        try:
            return conform({name: values[name] for name in self.inputs if name in values}, self._model)
        except InputError as error:
            raise InputError(f"{self.path.name} does not take inputs {describe(values)}: {error}") from None

    def run(self, values: Mapping[str, np.ndarray]) -> Feed:
        try:
            return self._opened().run(self.feed(values))
        except RunError as error:
            raise InputError(f"{self.path.name} does not run on inputs {describe(values)}: {error}.") from None

    def run_each(self, feeds: Iterable[Feed]) -> Iterator[Feed]:
        def together(some: list[Feed]) -> list[Feed]:
            session = self._opened()
            assert isinstance(session, SegmentedSession)
            return session.run_together(list(map(self.feed, some)), {}, None)

        with suppress(RunError):  # `run` then says why.
            self._opened()
        is_in_segments = isinstance(self._session, SegmentedSession)
        return run_in_groups(self.run, together, feeds) if is_in_segments else map(self.run, feeds)

    def _opened(self) -> Session | SegmentedSession:
        if self._session is None:
            model = canonicalise(self._loaded).model if is_large(self._loaded) else self._model
            program = Program(model, Executor(), self._held.enter_context(scratch_space()))
            self._session = self._held.enter_context(program.open())
        return self._session

    def choices(self, values: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """The indices that each TopK of the main graph returns, on a feed that the graph runs on."""
        names = [node.output[1] for node in self._model.graph.node if node.op_type == "TopK"]
        if not names:
            return []
        with scratch_space() as scratch:
            model = load(self.path, scratch).model
            model.graph.output.extend(ValueInfoProto(name=name) for name in names if name not in self.outputs)
            with Executor().open(portable(model, scratch)) as session:
                return list(session.run(self.feed(values), names).values())

    def close(self) -> None:
        self._held.close()
        self._session = None


@contextmanager
def open_graphs(paths: Iterable[Path]) -> Iterator[list[GraphFile]]:
    """Any sessions that they start last until the end of the block."""
    with ExitStack() as sessions:
        yield [sessions.enter_context(GraphFile(path)) for path in paths]


def describe(feed: Mapping[str, np.ndarray]) -> str:
    shapes = [f"{name} {list(value.shape)}" for name, value in feed.items()]
    return ", ".join(shapes[:4]) + (", …" if len(shapes) > 4 else "")
