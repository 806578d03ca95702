"""Options that several commands share, and how flags override a config file."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.errors import InputError

ConfigFile = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="Settings in TOML or JSON. Flags beat them.")
]
Samples = Annotated[
    list[str] | None,
    typer.Option(
        "--samples",
        metavar="PATH...",
        help="Inputs: .npz files or folders of them; for a model folder also texts, images or audio.",
    ),
]
Shapes = Annotated[
    list[str] | None, typer.Option("--shape", metavar="NAME=N", help="The size of a dynamic axis in synthetic samples.")
]
Tolerance = Annotated[
    float | None,
    typer.Option(
        "--tolerance", metavar="X", help="The largest relative error that passes. [default: 0.01; bfloat16: 0.08]"
    ),
]
Provider = Annotated[
    str | None,
    typer.Option(
        "--provider",
        metavar="auto|cuda|webgpu|simulated",
        help="Where fp16 runs. [default: auto, which is the target's own provider if that works]",
    ),
]
Reports = Annotated[
    list[Path] | None,
    typer.Option("--report", metavar="FILE", help="Also write a report: .json, .html, .md or JUnit .xml. Repeatable."),
]
Target = Annotated[
    str | None,
    typer.Option("--target", metavar="cuda|tensorrt|webgpu", help="Where the file will run. [default: cuda]"),
]
OpLibraries = Annotated[
    list[str] | None, typer.Option("--op-library", metavar="PATH", help="A library of custom operators. Repeatable.")
]
KeepOutputs = Annotated[
    list[str] | None,
    typer.Option("--keep-output", metavar="GLOB", help="Drop all other outputs, and what only they need. Repeatable."),
]
MinShare = Annotated[
    float | None,
    typer.Option("--min-fp16-share", metavar="X", help="Fail if less of the matrix work is in fp16, as in 0.9."),
]
Revision = Annotated[
    str | None, typer.Option("--revision", metavar="REV", help="The branch, tag or commit of a Hugging Face model.")
]
Task = Annotated[
    str | None, typer.Option("--task", metavar="TASK", help="What to export a checkpoint for. Inferred if left out.")
]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the Python code that comes with a checkpoint.")
]
Probes = Annotated[
    bool | None,
    typer.Option(
        "--probes/--no-probes",
        help="Also check quieter, louder, larger and longer inputs. [default: on]",
        show_default=False,
    ),
]
Fp16 = Annotated[
    bool | None, typer.Option("--fp16/--no-fp16", help="Compute in fp16. [default: on]", show_default=False)
]


def build_config(file: Path | None, shapes: list[str] | None = None, **flags: Any) -> OptimizationConfig:
    """A flag that was not given is None."""
    config = OptimizationConfig.from_file(file) if file else OptimizationConfig()
    given = {name: value for name, value in flags.items() if value is not None and value != []}
    return replace(config, shapes={**config.shapes, **dict(map(_axis_size, shapes or []))}, **given)


def _axis_size(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name.strip() or not size.strip().isdecimal():
        raise InputError(f"--shape takes NAME=N, such as sequence_length=128, not {text!r}.")
    return name.strip(), int(size)


def spread_lists(arguments: list[str]) -> list[str]:
    """Write `--samples a b` as `--samples a --samples b`, since an option takes a fixed number of values."""
    spread: list[str] = []
    listing = False
    for argument in arguments:
        if argument.startswith("-"):
            listing = argument.partition("=")[0] == "--samples"
        elif listing and argument.lower().endswith(".onnx"):
            listing = False
        elif listing and spread[-1] != "--samples":
            spread.append("--samples")
        spread.append(argument)
    return spread
