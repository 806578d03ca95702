"""The `onnx-fp16` command. Each subcommand has a file, and imports what is heavy only when it runs."""

from __future__ import annotations

import atexit
import gc
import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from onnx_fp16.cli.benchmark import benchmark
from onnx_fp16.cli.doctor import doctor
from onnx_fp16.cli.evaluate import evaluate
from onnx_fp16.cli.inspect import inspect
from onnx_fp16.cli.optimize import optimize
from onnx_fp16.cli.options import spread_lists
from onnx_fp16.cli.terminal import flush_stderr, reopen_closed_streams, reporting_errors
from onnx_fp16.cli.verify import verify
from onnx_fp16.environment import NO_TELEMETRY

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode="rich",
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS: tuple[Callable[..., None], ...] = (optimize, verify, inspect, evaluate, benchmark, doctor)
for command in _COMMANDS:
    app.command()(reporting_errors(command))


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"onnx-fp16 {version('onnx-fp16')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Convert fp32 models to fp16 ONNX, and verify that they give the same answers.

    Exit status: 0 done, 1 the check failed, 2 the command could not go on.
    """


def main() -> None:
    gc.set_threshold(100_000)  # A large graph is millions of objects that all stay alive.
    reopen_closed_streams()
    for name in ("SIGTERM", "SIGHUP"):  # Ending by an exception cleans up. Under nohup, SIGHUP stays ignored.
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))
    try:
        app(spread_lists(sys.argv[1:]), prog_name="onnx-fp16")
    finally:
        flush_stderr()


def run() -> None:
    """The command as a process. It spares Python the search for garbage as it ends, which takes a noticeable time."""
    os.environ.update(NO_TELEMETRY)
    atexit.register(gc.freeze)
    main()
