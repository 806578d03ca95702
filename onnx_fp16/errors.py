"""What the package raises and warns with."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any


class OnnxFp16Error(Exception):
    """The base of every error that this package raises on purpose."""


class InputError(OnnxFp16Error, ValueError):
    """A model, sample, option or path cannot be used. The command exits with 2."""


class VerificationError(OnnxFp16Error):
    """The check failed. The command exits with 1.

    `report` is what the call would have returned, and its `failures` say where.
    """

    def __init__(self, report: Any) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return "\n".join(self.report.failures)


class RunError(OnnxFp16Error):
    """A model could not be run: onnxruntime refused it or a feed, crashed, or did not finish.

    Callers of the package never see it. Whoever ran the model turns it into a verdict or an `InputError`.
    """


class Stalled(RunError):
    """A run was stopped at its time limit."""


class CannotBeRun(InputError):
    """No input can be made for the fp32 model, or onnxruntime does not run it. It can still be converted unverified."""


class OutOfMemory(InputError):
    """This machine has too little memory for a run. That says nothing about the model, so it is never a verdict."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"Out of memory: {cause}. Try smaller samples, more memory, or --no-verify.")


class GpuError(InputError):
    """The GPU cannot do what the CPU can. The simulation may take its place."""

    def __init__(self, cause: str, is_too_small: bool = False) -> None:
        super().__init__(f"{cause}. With --provider simulated, the CPU does the work instead.")
        self.cause, self.is_too_small = cause, is_too_small


class ConversionWarning(UserWarning):
    """The run went on, but its result may not be what was meant."""


_collected: ContextVar[list[str] | None] = ContextVar("collected_warnings", default=None)


def warn(*messages: str) -> None:
    """Warn the caller, and note it in the report that is being made, each message once."""
    noted = [] if (collected := _collected.get()) is None else collected
    for message in messages:
        if message not in noted:
            noted.append(message)
            warnings.warn(message, ConversionWarning, stacklevel=2)


@contextmanager
def collect_warnings() -> Iterator[list[str]]:
    """Yield the list that `warn` appends to within the block."""
    collected: list[str] = []
    token = _collected.set(collected)
    try:
        yield collected
    finally:
        _collected.reset(token)


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest of `known`, or nothing if none is near."""
    by_lower = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=0.4)
    return f" Did you mean {by_lower[nearest[0]]!r}?" if nearest else ""
