"""Where a half-precision model runs on this machine: in the simulation, or on one of onnxruntime's providers.

A backend has a `health`, can `open` a model in order to run it, and can `load` a file as a user's runtime will. Each
target lists those that can check a file for it. No other package asks which backend it has.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import ClassVar, TypeVar

from onnx import ModelProto

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.errors import GpuError, InputError, RunError, warn
from onnx_fp16.graph.flow import Flow
from onnx_fp16.precision.split_products import assumes_tf32
from onnx_fp16.runtime import engine
from onnx_fp16.runtime.custom_operators import checked_libraries
from onnx_fp16.runtime.executor import Executor, installation
from onnx_fp16.runtime.external import ExternalRunner
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.runtime.gpu import nvidia_gpu
from onnx_fp16.runtime.loading import Loading, load_as_written
from onnx_fp16.runtime.profiles import profiles_of, smallest_feed
from onnx_fp16.runtime.providers import Health, check_health, installation_problem
from onnx_fp16.runtime.reference import ReferenceRunner
from onnx_fp16.runtime.runner import Instrument, Runner
from onnx_fp16.storage.reader import Loaded
from onnx_fp16.storage.scratch import Scratch
from onnx_fp16.targets import Target

_Result = TypeVar("_Result")
Feeds = Sequence[Callable[[], Feed]]


@dataclass(frozen=True)
class Backend:
    """The simulation on the CPU, which works everywhere. The other backends are built on it."""

    method: ClassVar[str] = "simulated"
    """What a report calls it."""
    provider: ClassVar[str] = "cpu"
    is_simulated: ClassVar[bool] = True
    is_gpu: ClassVar[bool] = False

    target: Target
    scratch: Scratch
    op_libraries: tuple[str, ...] = ()
    version: str = ""
    """Of onnxruntime."""
    fault: str | None = None
    """Set if it runs but computes nonsense, so that nothing may pass on it."""
    slowest_reference: float | None = None
    """The most seconds that the fp32 model took. A half-precision counter can stall, and never end its loop."""
    tf32: bool = False
    """Whether the factors of fp32 products get only 10 bits, as on a GPU by default."""
    steps_sums: bool = True
    """Whether the simulation repeats each half-precision sum in steps. Only a search may do without that."""
    may_use_gpu: bool = False
    """False if the user has asked for the simulation."""

    @property
    def device(self) -> str:
        return "CPU"

    def health(self) -> Health:
        return Health(True, None)

    def open(
        self,
        model: ModelProto,
        seeds: Mapping[str, int] | None = None,
        instrument: Instrument | None = None,
        shares_memory: bool = False,
    ) -> Runner:
        """A model in half precision. Give `shares_memory` if many are open at once."""
        executor = replace(self.executor, shares_memory=shares_memory)
        return Runner(model, executor, self.target, self.scratch, seeds=seeds, instrument=instrument)

    def load(self, file: Loaded, flow: Flow, source: Flow, feeds: Feeds, probes: Feeds) -> Loading:
        """Show that the file loads and runs as it was written. `flow` has its model, and `source` is the fp32 one."""
        return load_as_written(
            file, flow, feeds[0](), replace(self.executor, as_deployed=True), self.target, self.scratch
        )

    def open_reference(self, model: ModelProto) -> ReferenceRunner:
        return ReferenceRunner(model, self._on_cpu, self._for_references, self.target, self.scratch)

    def open_for_measuring(self, model: ModelProto, seeds: Mapping[str, int], instrument: Instrument) -> Runner:
        """A model to be measured and not judged. It runs on the CPU, where any half precision in it is simulated."""
        try:
            return Runner(model, self._on_cpu, self.target, self.scratch, seeds=seeds, instrument=instrument)
        except RunError:
            if (on_gpu := self._for_references) is None:  # Otherwise the GPU may have an operator that the CPU lacks.
                raise
            return Runner(model, on_gpu, self.target, self.scratch, seeds=seeds, instrument=instrument)

    @property
    def for_search(self) -> Backend:
        """The backend that takes the many runs of a search."""
        return replace(self, steps_sums=False) if self.target.half_sums and self.steps_sums else self

    @property
    def for_first_check(self) -> Backend:
        """The backend that a file must pass first. If that is not this one, this one is asked only in the end."""
        return self

    def last_runner(self) -> ExternalRunner | None:
        """A real runtime that this machine has, and that is too slow for more than the last check."""
        return None

    @property
    def simulation(self) -> Backend:
        return Backend(self.target, self.scratch, self.op_libraries, self.version, tf32=self.tf32)

    @property
    def executor(self) -> Executor:
        """On a GPU a model is optimised as it will be for users. The simulation needs every node left as it is."""
        time_limit = None
        if self.slowest_reference is not None:
            time_limit = 60 + 200 * self.slowest_reference if self.is_simulated else 3600
        settings = (self.provider, not self.is_simulated, self.tf32, self.op_libraries, time_limit)
        return Executor(*settings, steps_sums=self.steps_sums)

    @property
    def _on_cpu(self) -> Executor:
        """For references and measurements. A candidate is not packed, so it rounds the same whole and in segments."""
        return Executor(op_libraries=self.op_libraries, packs_weights=True)

    @property
    def _for_references(self) -> Executor | None:
        """The GPU that runs the fp32 model, if one does."""
        return None


class TensorRt(Backend):
    """The values are simulated, and loading builds an engine, which needs no GPU. With one, the engine is also run."""

    def last_runner(self) -> ExternalRunner | None:
        return engine.runner_on_gpu(self.tf32, self.scratch) if self.may_use_gpu else None

    def load(self, file: Loaded, flow: Flow, source: Flow, feeds: Feeds, probes: Feeds) -> Loading:
        # What onnxruntime would rewrite as it loads the file is no concern of TensorRT's.
        loading = load_as_written(file, flow, feeds[0](), self.executor, self.target, self.scratch)
        if loading.fault:
            return loading
        assert file.path
        with self.open_reference(source.model) as reference:
            smallest = smallest_feed(source, feeds[0](), reference.run)
        profiles = profiles_of((feed() for feed in feeds), chain([smallest], (feed() for feed in probes)))
        try:
            return replace(loading, engine=engine.build(file.path, source, profiles, self.scratch))
        except RunError as error:
            return Loading(fault=f"TensorRT builds no engine from the converted model: {error}.")


class _Provider(Backend):
    is_simulated = False

    def health(self) -> Health:
        return check_health(self.provider)


class Cuda(_Provider):
    method = provider = "cuda"
    is_gpu = True

    @property
    def device(self) -> str:
        return nvidia_gpu() or "CUDA device 0"

    @property
    def _for_references(self) -> Executor | None:
        return None if self.fault else replace(self._on_cpu, provider=self.provider)


class WebGpu(_Provider):
    method = provider = "webgpu"
    is_gpu = True

    @property
    def device(self) -> str:
        return "WebGPU"

    @property
    def for_first_check(self) -> Backend:
        """It is only one of a browser's two providers, and its adapter may be software that is far too slow."""
        return self.simulation


class Arm64(_Provider):
    method = provider = "arm64"

    @property
    def for_first_check(self) -> Backend:
        """Another release may run more nodes in fp16 than this one, and the simulation assumes that it does."""
        return self.simulation


_BACKENDS: dict[str, type[Backend]] = {
    "simulated": Backend,
    "tensorrt": TensorRt,
    "cuda": Cuda,
    "webgpu": WebGpu,
    "arm64": Arm64,
}


def allowed_backends(provider: str, target: Target) -> list[type[Backend]]:
    """Those of the target's backends that the setting `provider` allows, the best first."""
    kinds = [_BACKENDS[name] for name in target.backends]
    allowed = [kind for kind in kinds if provider in ("auto", kind.method)]
    if not allowed:
        raise InputError(
            f"The {provider} provider shows nothing about a file for {target.label}. With --target {target.name}, "
            f"--provider takes auto or {' or '.join(kind.method for kind in kinds)}. Or give --target {provider}."
        )
    return allowed


def choose_backend(config: OptimizationConfig, target: Target, scratch: Scratch) -> Backend:
    """The best backend that is allowed and that works here."""
    kinds = allowed_backends(config.provider, target)
    try:
        version = installation().version
    except RunError as error:
        raise InputError(f"onnxruntime does not load: {error}. {installation_problem() or ''}".strip()) from None
    best = kinds[0](target, scratch, checked_libraries(config.op_libraries), version, tf32=assumes_tf32(config, target))
    health = best.health()
    if health.problem and len(kinds) > 1:
        if isinstance(best, Cuda) and (gpu := nvidia_gpu()):
            warn(f"The GPU ({gpu}) was not used, so the CPU takes its place: {health.problem} See `onnx-fp16 doctor`.")
        return best.simulation
    if not health.runs:
        raise InputError(f"The {best.method} provider does not work here: {health.problem} See `onnx-fp16 doctor`.")
    return replace(best, fault=health.problem, may_use_gpu=config.provider != "simulated")


def on_best_backend(
    config: OptimizationConfig, target: Target, scratch: Scratch, work: Callable[[Backend], _Result]
) -> _Result:
    """Do the work. If a GPU that the user did not insist on proves unable, do it again in the simulation."""
    backend = choose_backend(config, target, scratch)
    try:
        return work(backend)
    except GpuError as error:
        if len(allowed_backends(config.provider, target)) == 1:
            raise
        warn(f"The GPU was not used, so {target.half.label} is simulated. {error.cause}.")
        return work(backend.simulation)
