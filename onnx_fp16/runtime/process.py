"""The parent's end of the worker process, in which onnxruntime runs.

A call is one pickle down the worker's stdin, and its answer is one pickle up its stdout. This is the one
place that tells a refusal, a crash, a lack of memory and a stall apart.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from onnx_fp16 import environment
from onnx_fp16.errors import OutOfMemory, RunError, Stalled
from onnx_fp16.runtime import failures
from onnx_fp16.runtime.worker import READY

_KILLED = -9  # The status of a process that the kernel ended, as it does when memory runs out.
_USUAL_LIMIT = 600.0  # Seconds, for a call that runs no model.

_this_thread = threading.local()


class WorkerProcess:
    """It ends when nothing refers to it any more."""

    def __init__(self) -> None:
        self._started_by = _caller()
        self._is_ready = False
        script = Path(__file__).with_name("worker.py")
        self.process = subprocess.Popen(
            [sys.executable, "-P", str(script)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment.for_a_child(),
        )
        self._stop = weakref.finalize(self, _stop, self.process, os.getpid())

    @property
    def is_alive(self) -> bool:
        return self._stop.alive

    @property
    def is_usable(self) -> bool:
        """A fork must not share its parent's pipes, and a changed environment may mean other libraries."""
        return self.is_alive and self._started_by == _caller()

    def call(self, method: str, *arguments: Any, time_limit: float = _USUAL_LIMIT, provider: str = "cpu") -> Any:
        """Call a method of `worker.Worker`. If that takes over `time_limit` seconds, the process is killed."""
        assert self.process.stdin and self.process.stdout
        stalled = threading.Event()

        def give_up() -> None:
            stalled.set()
            self.process.kill()

        timer = threading.Timer(min(time_limit, threading.TIMEOUT_MAX), give_up)
        try:
            timer.start()
            self._wait_until_ready(self.process.stdout)
            pickle.dump((method, arguments), self.process.stdin, pickle.HIGHEST_PROTOCOL)
            self.process.stdin.flush()
            succeeded, result = pickle.load(self.process.stdout)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            status = self.process.wait()
            self._stop()
            if stalled.is_set():
                raise Stalled(f"it did not finish in {time_limit:.0f} s") from None
            if status == _KILLED:
                raise OutOfMemory("the system ended onnxruntime's process") from None
            raise RunError(f"onnxruntime crashed with status {status}") from None
        except BaseException:
            self._stop()  # Its answer would be taken for that of the next call.
            raise
        finally:
            timer.cancel()
        if succeeded:
            return result
        if failures.spoils_the_process(result):
            self._stop()
        raise failures.failure(result, provider)

    def _wait_until_ready(self, replies: IO[bytes]) -> None:
        """Skip whatever Python printed as it started, as a sitecustomize module may."""
        while not self._is_ready:
            line = replies.readline()
            if not line:
                raise EOFError
            self._is_ready = line.endswith(READY)


def worker() -> WorkerProcess:
    """This thread's worker, started if need be."""
    current: WorkerProcess | None = getattr(_this_thread, "worker", None)
    if current is None or not current.is_usable:
        current = _this_thread.worker = WorkerProcess()
    return current


def forget_worker() -> None:
    """Let this thread's worker end with its last session."""
    _this_thread.worker = None


def _caller() -> tuple[int, dict[str, str]]:
    return os.getpid(), dict(os.environ)


def _stop(process: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() == owner:  # Not in a fork of it.
        process.kill()
        with suppress(OSError), process:  # Closes the pipes, and waits.
            pass
