"""The end of the time that the search for a better candidate may take."""

from __future__ import annotations

import math
import time


class Deadline:
    """The clock starts when it is first read, which is when the search begins."""

    def __init__(self, seconds: float | None) -> None:
        self._seconds = math.inf if seconds is None else seconds
        self._end: float | None = None
        self.was_reached = False
        """Whether it has cut a search short."""

    @property
    def seconds_left(self) -> float:
        if self._end is None:
            self._end = time.monotonic() + self._seconds
        return max(self._end - time.monotonic(), 0.0)

    def has_passed(self) -> bool:
        self.was_reached = not self.seconds_left
        return self.was_reached
