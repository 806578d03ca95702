"""What every command shows: results on stdout, and warnings and errors on stderr."""

from __future__ import annotations

import functools
import os
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import ParamSpec, TextIO

import typer

from onnx_fp16 import files
from onnx_fp16.errors import ConversionWarning, InputError, OnnxFp16Error
from onnx_fp16.report.tables import printable

CHECK_FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130

_TRACEBACK = "ONNX_FP16_TRACEBACK"

P = ParamSpec("P")


def reporting_errors(command: Callable[P, None]) -> Callable[P, None]:
    """Python would end on any exception with status 1, which is reserved for a check that failed.

    The command's settings, model and reports also share one register of files.
    """

    @functools.wraps(command)
    def run(*arguments: P.args, **options: P.kwargs) -> None:
        for stream in (sys.stdout, sys.stderr):
            if hasattr(stream, "reconfigure"):
                stream.reconfigure(errors="backslashreplace")
        try:
            with warnings.catch_warnings(), files.register(force=bool(options.get("force"))):
                warnings.simplefilter("always", ConversionWarning)
                warnings.showwarning = _show_warning
                command(*arguments, **options)
        except typer.Exit:
            raise
        except KeyboardInterrupt:
            say("interrupted")
            raise typer.Exit(INTERRUPTED) from None
        except Exception as error:
            if os.environ.get(_TRACEBACK):
                traceback.print_exc()
            say(f"error: {_cause(error)}")
            raise typer.Exit(BAD_INPUT) from None

    return run


def reopen_closed_streams() -> None:
    """Otherwise the next file that is opened takes the number of a closed stream, and gets what is printed."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), number)
            os.set_inheritable(number, True)
            setattr(sys, name, os.fdopen(number, "w" if number else "r", closefd=False))


def print_result(text: str) -> None:
    """A reader that has had enough, such as `head`, must cost neither the report nor the exit status."""
    try:
        print(text, flush=True)
    except OSError as error:
        _silence(sys.stdout)
        if not isinstance(error, BrokenPipeError):
            raise InputError(f"The result could not be printed: {error.strerror}.") from None


def say(line: str) -> None:
    try:
        print(printable(line), file=sys.stderr, flush=True)
    except OSError:
        _silence(sys.stderr)


def flush_stderr() -> None:
    """Python changes the exit status if it cannot flush a stream as it ends."""
    try:
        sys.stderr.flush()
    except OSError:
        _silence(sys.stderr)


def _silence(stream: TextIO) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _cause(error: Exception) -> str:
    if isinstance(error, OnnxFp16Error | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return "out of memory. Try smaller samples, or --no-verify."
    return f"onnx-fp16 itself went wrong ({type(error).__name__}: {error}). Set {_TRACEBACK}=1 to see where."


def _show_warning(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
    if issubclass(category, ConversionWarning):  # Those of libraries mean nothing to the command's user.
        say(f"warning: {message}")
