"""onnxruntime sessions, held in a worker process."""

from __future__ import annotations

import itertools
import os
import pickle
import re
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from onnx import ModelProto

from onnx_fp16.errors import OnnxFp16Error
from onnx_fp16.graph import edit
from onnx_fp16.storage import tensors
from onnx_fp16.storage.contents import all_tensors
from onnx_fp16.storage.scratch import Scratch

Feed = dict[str, Any]
Outputs = dict[str, Any]

# Status codes, and the C++ source line and signature that raised.
_NOISE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S*/onnxruntime_src/\S+ [^(]*\([^)]*\)\S*( const)? ")
_numbers = itertools.count(1)
_local = threading.local()


class RunError(OnnxFp16Error):
    """onnxruntime refused a model or a feed, crashed, or did not finish."""


class _Worker:
    def __init__(self) -> None:
        self.owner = (os.getpid(), dict(os.environ))
        script = Path(__file__).with_name("worker.py")
        self.process = subprocess.Popen(
            [sys.executable, "-P", str(script)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
        )
        self.stop = weakref.finalize(self, _stop, self.process, os.getpid())

    def call(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        assert self.process.stdin and self.process.stdout
        timer = threading.Timer(timeout or 0, self.process.kill)
        try:
            if timeout:
                timer.start()
            pickle.dump((method, arguments), self.process.stdin, pickle.HIGHEST_PROTOCOL)
            self.process.stdin.flush()
            succeeded, result = pickle.load(self.process.stdout)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            status = self.process.wait()
            self.stop()
            if timeout and not timer.is_alive():
                raise RunError(f"it did not finish in {timeout:.0f} s") from None
            hint = ", as when memory runs out" if status == -9 else ""
            raise RunError(f"onnxruntime crashed with status {status}{hint}") from None
        except BaseException:
            self.stop()  # Its answer would be taken for that of the next call.
            raise
        finally:
            timer.cancel()
        if not succeeded:
            raise RunError(" ".join(_NOISE.sub("", result).split()).rstrip("."))
        return result


def _stop(process: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() == owner:  # Not in a fork of it.
        process.kill()
        with suppress(OSError), process:  # Closes the pipes, and waits.
            pass


def worker() -> _Worker:
    """This thread's worker, started if need be. It loads onnxruntime on its first call."""
    current: _Worker | None = getattr(_local, "worker", None)
    if current is None or not current.stop.alive or current.owner != (os.getpid(), dict(os.environ)):
        current = _local.worker = _Worker()
    return current


def release_worker() -> None:
    """Give back all memory, the GPU's too, once no session is left."""
    _local.worker = None


class Session:
    """A loaded model. `as_deployed` means onnxruntime's defaults; otherwise it changes no node."""

    def __init__(
        self, model: Path | Portable, provider: str = "cpu", as_deployed: bool = False, *, timed: bool = False
    ) -> None:
        self._worker, self._number = worker(), next(_numbers)
        source = (str(model.absolute()), None) if isinstance(model, Path) else model
        placed = self._worker.call("open", self._number, *source, provider, as_deployed, timed)
        self.cpu_nodes: list[str] | None = placed.get("cpu_nodes")

    @property
    def alive(self) -> bool:
        return self._worker.stop.alive

    def run(self, feed: Feed, names: list[str] | None = None, timeout: float | None = None) -> Outputs:
        return self._worker.call("run", self._number, feed, names, timeout=timeout)

    def time_runs(self, feed: Feed, bind: bool, warm_up: tuple[int, float], timed: tuple[int, float]) -> list[float]:
        """Seconds of each timed run. A phase is the least number of runs, and of seconds, that it lasts.

        With `bind`, inputs and outputs stay on the GPU.
        """
        return self._worker.call("time_runs", self._number, feed, bind, [warm_up, timed])

    def close(self) -> None:
        if self.alive:
            self._worker.call("close", self._number)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


Portable = tuple[bytes, str | None]
"""A serialised model, and the folder that its references are relative to."""


def portable(model: ModelProto, scratch: Scratch) -> Portable:
    """onnxruntime reads external data only from under one folder."""
    model = edit.copy(model)
    scratch.settle(model)
    references = [tensor for tensor, _ in all_tensors(model) if tensors.is_reference(tensor)]
    if not references:
        return model.SerializeToString(), None
    if len({Path(tensors.span(tensor).path).anchor for tensor in references}) > 1:  # On several drives.
        for tensor in references:
            scratch.spill(tensor)
    folder = os.path.commonpath({Path(tensors.span(tensor).path).parent for tensor in references})
    for tensor in references:
        where = tensors.span(tensor)
        tensors.refer(tensor, where._replace(path=os.path.relpath(where.path, folder)))
    return model.SerializeToString(), folder
