"""What every command shows: results on stdout, and progress, warnings and errors on stderr."""

from __future__ import annotations

import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec

import typer

from onnx_fp16 import progress
from onnx_fp16.errors import ConversionWarning, OnnxFp16Error
from onnx_fp16.report.text import printable

CHECK_FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130

P = ParamSpec("P")


def reporting_errors(command: Callable[P, None]) -> Callable[P, None]:
    @functools.wraps(command)
    def run(*arguments: P.args, **options: P.kwargs) -> None:
        for stream in (sys.stdout, sys.stderr):
            if hasattr(stream, "reconfigure"):
                stream.reconfigure(errors="backslashreplace")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("always", ConversionWarning)
                warnings.showwarning = _show_warning
                command(*arguments, **options)
        except (OnnxFp16Error, OSError) as error:
            _say(f"error: {error}")
            raise typer.Exit(BAD_INPUT) from None
        except MemoryError:
            _say("error: out of memory. Try smaller samples, or --no-verify.")
            raise typer.Exit(BAD_INPUT) from None
        except KeyboardInterrupt:
            _say("interrupted")
            raise typer.Exit(INTERRUPTED) from None

    return run


def print_result(text: str) -> None:
    """A reader that has had enough, such as `head`, must cost neither the report nor the exit status."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def showing_progress() -> Iterator[None]:
    """One line that is redrawn and then erased, on a terminal only."""
    if not sys.stderr.isatty():
        yield
        return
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


def _show_warning(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
    if issubclass(category, ConversionWarning):  # Those of libraries mean nothing to the command's user.
        _say(f"warning: {message}")


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr)
