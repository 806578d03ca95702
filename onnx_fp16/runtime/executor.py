"""The `Executor`, which alone starts onnxruntime sessions."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from onnx_fp16.errors import RunError
from onnx_fp16.runtime.feeds import Feed, Outputs
from onnx_fp16.runtime.portable import Portable
from onnx_fp16.runtime.process import WorkerProcess, forget_worker, worker

LONGEST_RUN = 4 * 3600.0
"""Seconds that one run may take, where nothing is known of how long it should."""

_session_numbers = itertools.count(1)


@dataclass(frozen=True)
class Executor:
    """Where and how models are run."""

    provider: str = "cpu"
    """`cpu`, `cuda` or `webgpu`."""
    as_deployed: bool = False
    """Whether sessions have onnxruntime's defaults. If not, it rewrites no node, and CUDA has TF32 off."""
    time_limit: float = LONGEST_RUN
    """Seconds for each run of a model."""

    def open(self, model: Path | Portable, *, timed: bool = False) -> Session:
        """Load a model. For one that is to be `timed`, no latency is given up to save memory."""
        process, number = worker(), next(_session_numbers)
        placement = process.call("open", number, *_source(model), self.provider, self.as_deployed, timed)
        return Session(process, number, self.time_limit, placement.get("cpu_nodes"))

    def log_of_opening(self, model: Path | Portable) -> str:
        """What onnxruntime logs as it tries to load the model. Only there does it name a missing library."""
        try:
            return worker().call("explain_open", *_source(model), self.provider, self.as_deployed)
        except RunError:
            return ""


class Phase(NamedTuple):
    """A series of runs that goes on until both minimums are reached."""

    runs: int
    seconds: float


@dataclass(frozen=True)
class Session:
    """A loaded model. Its methods raise `RunError` if onnxruntime refuses, crashes or stalls."""

    _process: WorkerProcess
    _number: int
    _time_limit: float
    cpu_nodes: list[str] | None
    """The nodes that a GPU provider left to the CPU. None on the CPU provider."""

    @property
    def is_alive(self) -> bool:
        """False once the worker has crashed or was stopped, whichever session caused that."""
        return self._process.is_alive

    def run(self, feed: Feed, names: list[str] | None = None, time_limit: float | None = None) -> Outputs:
        """The outputs with these names, or all. A `time_limit` takes the place of the executor's."""
        return self._process.call("run", self._number, feed, names, time_limit=time_limit or self._time_limit)

    def time_runs(self, feed: Feed, bind: bool, warm_up: Phase, timed: Phase) -> list[float]:
        """Seconds of each timed run. With `bind`, inputs and outputs stay on the GPU."""
        phases = [tuple(warm_up), tuple(timed)]  # The worker imports nothing of this package.
        time_limit = self._time_limit * (warm_up.runs + timed.runs)
        return self._process.call("time_runs", self._number, feed, bind, phases, time_limit=time_limit)

    def close(self) -> None:
        if self.is_alive:
            self._process.call("close", self._number)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Installation(NamedTuple):
    """What the installed onnxruntime says of itself."""

    version: str
    providers: list[str]
    cuda_version: str | None


def installation() -> Installation:
    return Installation(**worker().call("about"))


def release_worker() -> None:
    """Give back all memory, the GPU's too, once no session is left."""
    forget_worker()


def _source(model: Path | Portable) -> tuple[str | bytes, str | None]:
    if isinstance(model, Path):
        return str(model.absolute()), None
    return model.serialised, model.folder
