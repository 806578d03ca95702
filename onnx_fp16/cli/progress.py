"""Shows on stderr what a command is doing: a line that is redrawn on a terminal, and plain lines in a log."""

from __future__ import annotations

import math
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TextIO

from onnx_fp16 import progress
from onnx_fp16.report.tables import printable

HEARTBEAT = 20.0
"""Seconds after which a log gets another line for a stage that is still running."""


def showing_progress() -> AbstractContextManager[None]:
    return _redrawn_line() if sys.stderr.isatty() else _plain_lines()


@contextmanager
def _redrawn_line() -> Iterator[None]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(file=sys.stderr), transient=True, redirect_stdout=False) as display:
        task = display.add_task("start", total=None)

        def show(activity: str, done: int, total: int | None) -> None:
            display.tasks[0].total = total
            display.update(task, description=printable(activity), completed=done)

        with progress.listening(show):
            yield


@contextmanager
def _plain_lines() -> Iterator[None]:
    log, finished = _Log(sys.stderr), threading.Event()

    def keep_talking() -> None:
        while not finished.wait(HEARTBEAT / 10):
            log.repeat_if_silent()

    thread = threading.Thread(target=keep_talking, daemon=True)
    thread.start()
    try:
        with progress.listening(log.note):
            yield
    finally:
        finished.set()
        thread.join()


class _Log:
    """Each stage gets a line when it begins, unless it has just had one, as in a search.

    What goes on within a stage gets a line only once it has taken a while.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._start = self._last_line = self._began = time.monotonic()
        self._stage = self._state = ""
        self._printed_at: dict[str, float] = {}

    def note(self, activity: str, done: int, total: int | None) -> None:
        stage, now = activity.partition(":")[0], time.monotonic()  # What follows a colon keeps changing.
        if stage != self._stage:
            self._began = now
        self._stage, self._state = stage, f"{activity} ({done} of {total})" if total and done else activity
        if isinstance(activity, progress.Stage) and now - self._printed_at.get(stage, -math.inf) > HEARTBEAT / 4:
            self._print()

    def repeat_if_silent(self) -> None:
        now = time.monotonic()
        is_unannounced = self._stage not in self._printed_at and now - self._began >= HEARTBEAT / 10
        if self._state and (is_unannounced or now - self._last_line >= HEARTBEAT):
            self._print()

    def _print(self) -> None:
        self._last_line = self._printed_at[self._stage] = time.monotonic()
        with suppress(OSError):  # A log that cannot be written is no reason to stop the work.
            self._stream.write(f"[{self._last_line - self._start:4.0f} s] {printable(self._state)}\n")
            self._stream.flush()
