"""Wall time and peak resident memory of a command, with every process that it starts."""

from __future__ import annotations

import itertools
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

ONNX_FP16 = (sys.executable, "-m", "onnx_fp16")

Command = Sequence[str | Path]

_SAMPLE_SECONDS = 0.02
_SAMPLES_A_SEARCH = 5
"""Finding the children reads the whole process table, which would slow the command down."""
_MOST_RUNS, _REPEAT_SECONDS = 5, 4.0
_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int
    problem: str | None = None
    """Why the command gave no result."""
    largest_process: int = 0
    """The peak of the one process that had most."""


def measure(command: Command, log: Path, limit: float) -> Cost:
    """The median time and the highest peak. A quick command is repeated, since one run of it is mostly noise."""
    runs = [_run(command, log, limit)]
    while not runs[-1].problem and len(runs) < _MOST_RUNS and sum(run.seconds for run in runs) < _REPEAT_SECONDS:
        runs.append(_run(command, log, limit))
    if runs[-1].problem:
        return runs[-1]
    return Cost(
        statistics.median(run.seconds for run in runs),
        max(run.peak_bytes for run in runs),
        None,
        max(run.largest_process for run in runs),
    )


def warm(path: Path) -> None:
    """Read a file into the page cache, so that the first tool does not pay for the disk."""
    with path.open("rb") as stream:
        while stream.read(2**20):
            pass


def _run(command: Command, log: Path, limit: float) -> Cost:
    # A command that is stopped cannot remove its temporary files.
    with log.open("wb") as stream, tempfile.TemporaryDirectory() as temporary:
        environment = {**os.environ, "TMPDIR": temporary}
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=stream, stderr=stream, env=environment, process_group=0)
        watch = _Watch(process.pid, start + limit)
        watch.start()
        try:
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start
        finally:
            watch.finish()
    process.returncode = os.waitstatus_to_exitcode(status)
    # The kernel's figure misses no spike, but is that of the largest single process.
    peak = max(watch.peak, usage.ru_maxrss * _MAXRSS_UNIT)
    if not process.returncode:
        return Cost(seconds, peak, None, usage.ru_maxrss * _MAXRSS_UNIT)
    return Cost(seconds, peak, f"stopped after {limit:g} s" if seconds >= limit else _cause(process.returncode, log))


def _cause(status: int, log: Path) -> str:
    if status < 0:
        return f"killed by {signal.Signals(-status).name}"
    lines = log.read_text(errors="replace").strip().splitlines() or [f"exit status {status}"]
    return next((line for line in lines if line.startswith("FAILED")), lines[-1])


class _Watch(threading.Thread):
    """Samples the summed memory of a process and its descendants, and ends them at the deadline."""

    def __init__(self, leader: int, deadline: float) -> None:
        super().__init__()
        self._leader, self._deadline, self._finished = psutil.Process(leader), deadline, threading.Event()
        self.peak = 0

    def run(self) -> None:
        samples, children = itertools.count(), []
        while not self._finished.wait(_SAMPLE_SECONDS) and time.perf_counter() < self._deadline:
            with suppress(psutil.Error):  # One of them has just ended.
                if next(samples) % _SAMPLES_A_SEARCH == 0:
                    children = self._leader.children(recursive=True)
                self.peak = max(self.peak, sum(member.memory_info().rss for member in (self._leader, *children)))
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._leader.pid, signal.SIGKILL)

    def finish(self) -> None:
        self._finished.set()
        self.join()
