"""The `Executor`, which alone starts onnxruntime sessions."""

from __future__ import annotations

import itertools
from abc import abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from onnx_fp16.errors import RunError
from onnx_fp16.runtime.feeds import Feed, Outputs
from onnx_fp16.runtime.portable import Portable
from onnx_fp16.runtime.process import WorkerProcess, forget_worker, worker
from onnx_fp16.runtime.time_limits import Bulk
from onnx_fp16.runtime.worker import SECONDS_OF_STEPS, Settings, Steps

_session_numbers = itertools.count(1)


@dataclass(frozen=True)
class Executor:
    """Where and how models are run."""

    provider: str = "cpu"
    """`cuda`, `webgpu`, `cpu` for the simulation, or `arm64` for the CPU provider's own half precision."""
    as_deployed: bool = False
    """Whether onnxruntime optimises the graph as it does by default. If not, it rewrites no node."""
    tf32: bool = False
    """Whether CUDA may round the factors of fp32 products to 10 bits, as it does by default."""
    op_libraries: tuple[str, ...] = ()
    """Paths of libraries with custom operators."""
    time_limit: float | None = None
    """Seconds for each run of a model. Without it, the limit follows from the sizes of the model and the feed."""
    shares_memory: bool = False
    """Whether sessions take their activations from one pool. Otherwise each holds its own peak until it is closed."""
    packs_weights: bool = False
    """Whether each matrix is laid out for its kernel once, and not in every run. That changes the order of its sums.

    Otherwise the weights stay mapped from their files. A model that runs as deployed is always packed.
    """
    steps_sums: bool = False
    """Whether the simulation repeats a half-precision sum in steps. Otherwise it estimates the error."""
    provider_options: tuple[tuple[str, str], ...] = ()
    """Further ones for CUDA."""

    def open(self, model: Portable, *, timed: bool = False) -> Session:
        """Load a model. For one that is to be `timed`, no latency is given up to save memory."""
        process, number = worker(), next(_session_numbers)
        arguments = (number, model.source, model.folder, self._settings(timed))
        cpu_nodes = process.call("open", *arguments, time_limit=model.bulk.seconds_to_load(), provider=self.provider)
        if model.widened:
            process.call("widen", number, model.widened, time_limit=model.bulk.seconds_to_load())
        return Session(process, number, self, model.bulk, cpu_nodes)

    def log_of_opening(self, model: Portable) -> str:
        """What onnxruntime logs as it tries to load the model. Only there does it name a missing library."""
        try:
            return worker().call("explain_open", model.source, model.folder, self._settings(timed=False))
        except RunError:
            return ""

    def _settings(self, timed: bool) -> tuple[Any, ...]:
        return tuple(
            Settings(
                self.provider,
                self.as_deployed,
                self.tf32,
                self.op_libraries,
                timed,
                self.shares_memory,
                self.packs_weights,
                self.provider_options,
            )
        )


class Phase(NamedTuple):
    """A series of runs that goes on until both minimums are reached."""

    runs: int
    seconds: float


class Closing(AbstractContextManager[Any]):
    """Is closed at the end of a `with` block."""

    @abstractmethod
    def close(self) -> None: ...

    def __exit__(self, *_: object) -> None:
        self.close()


@dataclass(frozen=True)
class Session(Closing):
    """A loaded model. Its methods raise `RunError` if onnxruntime refuses, crashes or stalls.

    A lack of memory is `OutOfMemory`, or `GpuError` on a GPU.
    """

    _process: WorkerProcess
    _number: int
    _executor: Executor
    _bulk: Bulk
    cpu_nodes: list[str] | None
    """The nodes that a GPU provider left to the CPU. None on the CPU provider."""

    @property
    def is_alive(self) -> bool:
        """False once the worker has crashed or was stopped, whichever session caused that."""
        return self._process.is_alive

    def run(self, feed: Feed, names: list[str] | None = None, time_limit: float | None = None) -> Outputs:
        """The outputs with these names, or all. A `time_limit` takes the place of the executor's."""
        return self._call("run", feed, names, time_limit=time_limit or self._time_limit(feed))

    def run_side_by_side(self, feeds: list[Feed], names: list[str] | None) -> list[Outputs]:
        """As `run` for each. Much of a small run is on one core, so the other cores take the next feed meanwhile."""
        return self._call("run_side_by_side", feeds, names, time_limit=max(map(self._time_limit, feeds)))

    def run_steps(self, feed: Feed, steps: Steps) -> tuple[Feed, list[Outputs]]:
        """The feed that would come next, and the outputs that were recorded. The steps stay inside the worker."""
        recorded: list[Outputs] = []
        while steps.changes:
            limit = self._time_limit(feed) + SECONDS_OF_STEPS
            done, feed, more = self._call("run_steps", feed, tuple(steps), time_limit=limit)
            steps, recorded = steps.after(done), recorded + more
        return feed, recorded

    def time_runs(self, feed: Feed, bind: bool, warm_up: Phase, timed: Phase) -> list[float]:
        """Seconds of each timed run. With `bind`, inputs and outputs stay on the GPU."""
        self.run(feed)  # A model that never ends then costs the limit of one run.
        phases = [tuple(warm_up), tuple(timed)]  # The worker imports nothing of this package.
        time_limit = self._time_limit(feed) * (warm_up.runs + timed.runs)
        return self._call("time_runs", feed, bind, phases, time_limit=time_limit)

    def time_once(self, feed: Feed, bind: bool) -> float:
        """Seconds of the very first run on this feed."""
        return self._call("time_runs", feed, bind, [(1, 0.0)], time_limit=self._time_limit(feed))[0]

    def output_types(self) -> dict[str, str]:
        """As onnxruntime infers them, and spelled as in operator schemas."""
        return self._process.call("output_types", self._number)

    def close(self) -> None:
        if self.is_alive:
            self._process.call("close", self._number)

    def _time_limit(self, feed: Feed) -> float:
        return self._executor.time_limit or self._bulk.seconds_to_run(feed)

    def _call(self, method: str, *arguments: Any, time_limit: float) -> Any:
        provider = self._executor.provider
        return self._process.call(method, self._number, *arguments, time_limit=time_limit, provider=provider)


class Installation(NamedTuple):
    """What the installed onnxruntime says of itself."""

    version: str
    providers: list[str]
    cuda_version: str | None


def installation() -> Installation:
    return Installation(**worker().call("about"))


def quantise(matrix: np.ndarray, block: int) -> tuple[np.ndarray, np.ndarray]:
    return worker().call("quantise", matrix, block)


def start_worker() -> None:
    """Let it load onnxruntime while the caller does something else."""
    worker()


def release_worker() -> None:
    """Give back all memory, the GPU's too, once no session is left."""
    forget_worker()
