"""The process in which onnxruntime runs, so that a model that crashes it is a finding and not the end.

`process.py` starts this file as a script and calls the methods of `Worker` through its pipes. It
imports nothing of the package, to start quickly.
"""

from __future__ import annotations

import math
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from typing import IO, Any, NamedTuple
from weakref import WeakValueDictionary

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
SECONDS_OF_STEPS = 1.0
"""A call takes steps for so long, so that an endless one is noticed as soon as in any other run."""
_LONGEST_CYCLE = 16
_SIDE_BY_SIDE = 2  # Each run holds activations of its own.
_WIDENED_AT_ONCE = 2**18
READY = b"<the worker of onnx-fp16 is ready>\n"


class Settings(NamedTuple):
    """How a session is made. It travels as a plain tuple. `Executor` explains the fields."""

    provider: str
    as_deployed: bool
    tf32: bool
    op_libraries: tuple[str, ...]
    timed: bool
    shares_memory: bool
    packs_weights: bool
    provider_options: tuple[tuple[str, str], ...]


class Steps(NamedTuple):
    """A run of many steps, in which some outputs come back as inputs. It travels as a plain tuple."""

    states: dict[str, str]
    """For each input, the output that is fed back to it."""
    changes: list[dict[str, Any] | None]
    """For each step, the other inputs that it gets anew."""
    recorded: list[bool]
    """For each step, whether its outputs are wanted."""

    def after(self, done: int) -> Steps:
        return Steps(self.states, self.changes[done:], self.recorded[done:])


def take_steps(
    run: Callable[[dict[str, Any]], dict[str, Any]], feed: dict[str, Any], steps: Steps, seconds: float = math.inf
) -> tuple[int, dict[str, Any], list[dict[str, Any]]]:
    """Returns how many steps were taken in the time, the feed of the next, and the outputs that were recorded."""
    end, recorded, done = time.perf_counter() + seconds, [], 0
    for change, is_recorded in zip(steps.changes, steps.recorded, strict=True):
        feed = feed | (change or {})
        outputs = run(feed)
        feed = feed | {given: outputs[name].astype(feed[given].dtype) for given, name in steps.states.items()}
        recorded += [outputs] * is_recorded
        done += 1
        if time.perf_counter() > end:
            break
    return done, feed, recorded


class Worker:
    def __init__(self) -> None:
        import onnxruntime

        self.ort = onnxruntime
        self.ort.disable_telemetry_events()  # Some builds for Windows ignore the environment.
        self.ort.set_default_logger_severity(4)
        self.sessions: dict[int, Any] = {}
        self.weights: dict[int, dict[str, Any]] = {}
        """For a session, the weights that it takes as inputs."""
        self.widened: WeakValueDictionary[str, Any] = WeakValueDictionary()
        """The same arrays by where they were read, so that sessions which are open together share them."""

    def about(self) -> dict[str, Any]:
        return {
            "version": self.ort.__version__,
            "providers": self.ort.get_available_providers(),
            "cuda_version": getattr(self.ort, "cuda_version", None),
        }

    def open(self, number: int, model: bytes | str, folder: str | None, settings: tuple[Any, ...]) -> list[str] | None:
        """Returns the nodes that a GPU provider leaves to the CPU."""
        provider, as_deployed, tf32, op_libraries, timed, shares_memory, packs, provider_options = Settings(*settings)
        options = self.ort.SessionOptions()
        options.log_severity_level = 4
        for library in op_libraries:
            options.register_custom_ops_library(library)
        if not timed:  # These save memory and idle cores, and cost a little latency.
            options.enable_mem_pattern = False
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if not as_deployed:
            options.graph_optimization_level = self.ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.execution_order = self.ort.ExecutionOrder.PRIORITY_BASED  # Nodes then run in the graph's order.
            is_quantised = isinstance(model, bytes) and b"MatMulNBits" in model  # Unpacked, that is many times slower.
            options.add_session_config_entry("session.disable_prepacking", "0" if packs or is_quantised else "1")
        if shares_memory:
            _register_shared_arena()
            options.add_session_config_entry("session.use_env_allocators", "1")
        if folder:
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        if provider in ("cpu", "arm64"):
            self.sessions[number] = self.ort.InferenceSession(model, options, [CPU], enable_fallback=0)
            return None
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if provider == "cuda":
            _preload_cuda()
            wanted, providers = CUDA, [(CUDA, {"use_tf32": int(tf32), **dict(provider_options)}), CPU]
            session = self.ort.InferenceSession(model, options, providers, enable_fallback=0)
        else:
            with _diverted_stderr():  # Dawn, the library under WebGPU, talks of its limits there.
                wanted = _webgpu_device().ep_name
                options.add_provider_for_devices([_webgpu_device()], {})
                session = self.ort.InferenceSession(model, options, enable_fallback=0)
        if session.get_providers()[0] != wanted:  # Even without fallback it only logs this.
            raise RuntimeError(f"onnxruntime fell back from {wanted} to the CPU")
        self.sessions[number] = session
        parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name == CPU]
        return [f"{node.name} ({node.op_type})" for part in parts for node in part.get_nodes()]

    def widen(self, number: int, weights: list[tuple[str, str, int, list[int], bool]]) -> None:
        def read(weight: tuple[str, str, int, list[int], bool]) -> tuple[str, Any]:
            name, place = weight[0], weight[1:]
            array = self.widened.get(repr(place))
            if array is None:
                array = self.widened[repr(place)] = _read_widened(*place)
            return name, array

        with ThreadPoolExecutor(2) as pool:
            self.weights[number] = dict(pool.map(read, weights))

    def quantise(self, matrix: Any, block: int) -> tuple[Any, Any]:
        """The 4-bit blocks and the scales that onnxruntime's MatMulNBitsQuantizer gives, without zero points."""
        import numpy
        from onnxruntime.capi._pybind_state import quantize_matmul_4bits

        rows, columns = matrix.shape
        blocks = -(-rows // block)
        packed = numpy.zeros((columns, blocks, block // 2), numpy.uint8)
        scales, zeros = (
            numpy.zeros((columns, blocks), numpy.float32),
            numpy.zeros((columns, -(-blocks // 2)), numpy.uint8),
        )
        padded = numpy.ascontiguousarray(numpy.pad(matrix, ((0, -rows % block), (0, 0))))
        quantize_matmul_4bits(packed, padded, scales, zeros, block, columns, rows, True)
        return packed, scales

    def output_types(self, number: int) -> dict[str, str]:
        return {output.name: output.type for output in self.sessions[number].get_outputs()}

    def explain_open(self, *arguments: Any) -> str:
        """What onnxruntime logs while it opens a session: only there does it name a missing library."""
        with _diverted_stderr() as log:
            self.ort.set_default_logger_severity(3)
            try:
                self.open(0, *arguments)
            except Exception as error:
                os.write(2, f"\n{error}".encode())
            finally:
                self.ort.set_default_logger_severity(4)
                self.close(0)
            log.seek(0)
            return log.read().replace(b"\0", b"").decode(errors="replace")

    def run(self, number: int, feed: dict[str, Any], names: list[str] | None) -> dict[str, Any]:
        session = self.sessions[number]
        names = names or [output.name for output in session.get_outputs()]
        return dict(zip(names, session.run(names, feed | self.weights.get(number, {})), strict=True))

    def run_side_by_side(self, number: int, feeds: list[Any], names: list[str] | None) -> list[dict[str, Any]]:
        with ThreadPoolExecutor(_SIDE_BY_SIDE) as pool:
            return list(pool.map(lambda feed: self.run(number, feed, names), feeds))

    def run_steps(self, number: int, feed: dict[str, Any], steps: tuple[Any, ...]) -> tuple[Any, ...]:
        """Once a state has settled, or goes round in a short cycle, its steps are known and are not run again."""
        import numpy

        known: dict[bytes, dict[str, Any]] = {}
        names = list(self.output_types(number))

        def run(values: dict[str, Any]) -> dict[str, Any]:
            key = pickle.dumps([each.tobytes() if hasattr(each, "tobytes") else each for each in values.values()])
            if key not in known:
                if len(known) == _LONGEST_CYCLE:
                    del known[next(iter(known))]
                known[key] = self.run(number, values, names)
            return known[key]

        with numpy.errstate(over="ignore"):
            return take_steps(run, feed, Steps(*steps), SECONDS_OF_STEPS)

    def time_runs(self, number: int, feed: dict[str, Any], bind: bool, phases: list[tuple[int, float]]) -> list[float]:
        """Seconds of each run in the last phase. A phase lasts for at least so many runs and so many seconds."""
        session = self.sessions[number]
        binding = session.io_binding() if bind else None
        if binding:
            for name, value in feed.items():
                binding.bind_cpu_input(name, value)  # Copies it, now, to the device of the nodes that read it.
            binding.synchronize_inputs()
        for runs, seconds in phases:
            times: list[float] = []
            end = time.perf_counter() + seconds
            while len(times) < runs or time.perf_counter() < end:
                times.append(_time_bound(session, binding) if binding else _time_plain(session, feed))
        return times

    def close(self, number: int) -> None:
        self.sessions.pop(number, None)
        self.weights.pop(number, None)


def _read_widened(path: str, offset: int, shape: list[int], is_bfloat16: bool) -> Any:
    import numpy

    wide = numpy.empty(math.prod(shape), numpy.float32)
    with open(path, "rb") as stream:  # noqa: PTH123
        stream.seek(offset)
        for start in range(0, wide.size, _WIDENED_AT_ONCE):
            part = wide[start : start + _WIDENED_AT_ONCE]
            bits = numpy.frombuffer(stream.read(2 * part.size), "<u2")
            if is_bfloat16:  # It is the upper half of an fp32 number.
                numpy.left_shift(bits, 16, out=part.view(numpy.uint32), dtype=numpy.uint32)
            else:
                part[:] = bits.view(numpy.float16)
    return wide.reshape(shape)


def _time_plain(session: Any, feed: dict[str, Any]) -> float:
    start = time.perf_counter()
    session.run(None, feed)
    return time.perf_counter() - start


def _time_bound(session: Any, binding: Any) -> float:
    for output in session.get_outputs():  # Anew, or the last run's shapes are demanded of this one.
        binding.bind_output(output.name, "cuda")
    start = time.perf_counter()
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    return time.perf_counter() - start


@contextmanager
def _diverted_stderr() -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as log:
        saved = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield log
        finally:
            os.dup2(saved, 2)
            os.close(saved)


@cache
def _register_shared_arena() -> None:
    import onnxruntime as ort

    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({}))


@cache
def _preload_cuda() -> None:
    """Load the libraries that the `cuda` extra installs."""
    import onnxruntime

    onnxruntime.preload_dlls()


@cache
def _webgpu_device() -> Any:
    os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    import onnxruntime
    import onnxruntime_ep_webgpu as plugin

    onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    for device in onnxruntime.get_ep_devices():
        if device.ep_name == plugin.get_ep_name():
            return device
    raise RuntimeError("the WebGPU plugin found no device")


def _end_with(parent: int) -> None:
    """A parent that is killed cannot stop this process, and a model may be in an endless loop."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(0)


def serve(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides when this ends.
    if os.name == "posix":  # Windows does not tell a process that its parent has gone.
        threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    nowhere = os.open(os.devnull, os.O_WRONLY)  # If stderr is closed, this takes its place, and the replies do not.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(nowhere, 1)  # onnxruntime prints some of its failures.
    replies.write(READY)
    replies.flush()
    start = cache(Worker)
    with suppress(Exception):  # The first call then tries again, and its reply says what is wrong.
        start()
    while True:
        try:
            method, arguments = pickle.load(sys.stdin.buffer)
        except (EOFError, pickle.UnpicklingError):
            os._exit(0)
        try:
            reply = (True, getattr(start(), method)(*arguments))
        except Exception as error:  # onnxruntime's exceptions share no narrower base.
            reply = (False, str(error) or type(error).__name__)
        try:
            pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()
        except OSError:
            os._exit(0)
        del reply, arguments


if __name__ == "__main__":
    serve(os.getppid())
