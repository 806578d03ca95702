"""Stages of a run: timed for the report, and shown to whoever listens."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Listener = Callable[[str, int, int | None], None]
"""Takes what is being done, how many units are done, and of how many if that is known."""

_listener: ContextVar[Listener | None] = ContextVar("progress_listener", default=None)


class Stage(str):
    """The name of a stage, as opposed to an activity within one."""


def advance(activity: str, done: int = 0, total: int | None = None) -> None:
    """Say what the run is doing now."""
    if listener := _listener.get():
        listener(activity, done, total)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send the progress made within the block to `listener`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


class Stopwatch:
    """Adds up wall time by stage."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        advance(Stage(stage))
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[stage] = round(self.seconds.get(stage, 0.0) + time.perf_counter() - start, 3)
