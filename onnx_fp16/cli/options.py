"""The flag of each setting, the options that several commands share, and how flags override a config file."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.errors import InputError

_PANELS: dict[str, dict[str, tuple[str, str]]] = {
    "Where the model will run": {
        "target": ("--target NAME", "Where the file will run: cuda, tensorrt, webgpu or arm64."),
        "half_type": ("--half-type TYPE", "The 16-bit type: float16 or bfloat16."),
        "tf32": ("--tf32/--no-tf32", "The GPU rounds fp32 products to TF32, as it does unless it is told not to."),
        "optimization_level": ("--level N", "Graph optimisation: 0 none, 1 standard ONNX, 2 fused operators."),
        "opset": ("--opset N", "Export at this opset, or raise a file to it."),
        "op_libraries": ("--op-library PATH", "A library of custom operators. Repeatable."),
        "external_data": ("--external-data", "Write weights to OUT_data at any size, not only above 2 GB."),
    },
    "The check": {
        "tolerance": ("--tolerance X", "The largest relative error that passes. Without it 0.01, or 0.08 in bfloat16."),
        "preprocess": (
            "--preprocess HOW",
            "How files become inputs: yolo, imagenet, unit, a folder or id with a preprocessor, or FILE.py:NAME.",
        ),
        "max_miss_rate": ("--max-miss-rate X", "Pass if unseen rows show that at most this share of rows miss."),
        "holdout": ("--holdout X", "The share of the rows that the search does not see. Half, from 16 rows on."),
        "strict": ("--strict", "Excuse nothing: no near tie, no padding and no smaller mask."),
        "min_fp16_share": ("--min-fp16-share X", "Fail if less of the matrix work is in fp16, as in 0.9."),
        "verify": ("--verify/--no-verify", "Run the model to check and tune it."),
        "probes": ("--probes/--no-probes", "Also check quieter, louder, larger and longer inputs."),
        "provider": (
            "--provider NAME",
            "Where fp16 runs: auto, simulated, or the target's own: cuda, webgpu or arm64.",
        ),
        "runner": ("--runner COMMAND", "A command that makes the last check on your own runtime. See docs/runners.md."),
        "shapes": ("--shape NAME=N", "The size of a dynamic axis in synthetic samples."),
        "keep_failed": ("--keep-failed", "Write the best candidate even if it fails."),
    },
    "The search, and plans": {
        "repair": ("--repair/--no-repair", "Move nodes to fp32 if the check fails."),
        "time_limit": ("--time-limit SECONDS", "End the search with the best candidate so far."),
        "save_plan": ("--save-plan FILE", "Write every decision to this JSON file."),
        "plan": ("--plan FILE", "Apply a saved plan, with no search."),
    },
    "Precision of nodes and weights": {
        "fp16": ("--fp16/--no-fp16", "Compute in fp16."),
        "op_block_list": ("--block-op OP", "Keep this operator in fp32. Repeatable."),
        "node_block_list": ("--block-node GLOB", "Keep these nodes in fp32. Repeatable."),
        "op_allow_list": ("--allow-op OP", "Force this operator to fp16. Repeatable."),
        "node_allow_list": ("--allow-node GLOB", "Force these nodes to fp16. Repeatable."),
        "weights_precision": (
            "--weights-precision TYPE",
            "How weights are stored. float16 means all, or the run fails. int4 quantises the matrices.",
        ),
        "reconvert": ("--reconvert", "Widen a model that has fp16 values to fp32, and convert it anew."),
        "converter": ("--converter NAME", "Whose conversion to verify: native or onnxconverter-common."),
    },
    "Inputs and outputs": {
        "keep_io_types": ("--keep-io-types/--no-keep-io-types", "Inputs and outputs stay fp32."),
        "half_io": ("--half-io GLOB", "Make these inputs and outputs fp16. Repeatable."),
        "output_dtype": ("--output-dtype TYPE", "The type of the float outputs: float16, bfloat16 or float32."),
        "keep_outputs": ("--keep-output GLOB", "Drop all other outputs, and what only they need. Repeatable."),
        "input_roles": ("--input-role GLOB=ROLE", "One of mask, positions, length, ids, image, audio, state and data."),
    },
    "Hugging Face models": {
        "task": ("--task TASK", "What to export a checkpoint for. Inferred if left out."),
        "revision": ("--revision REV", "The branch, tag or commit of a Hugging Face model."),
        "trust_remote_code": ("--trust-remote-code", "Run the Python code that comes with a checkpoint."),
    },
}
"""For each panel of `--help`, its settings with their flags. A flag's type and default are those of its setting."""

ALL_SETTINGS = [name for settings in _PANELS.values() for name in settings]
_NUMBERS = {"opset": int} | dict.fromkeys(("tolerance", "time_limit", "holdout", "max_miss_rate"), float)
"""Their default, None, does not show their type."""

Flags = Mapping[str, Any]
"""The values of a command's settings and of `--config`. One that was not given is None."""

Model = Annotated[
    str, Argument(metavar="MODEL", help="An .onnx file, hf://OWNER/REPO/PATH.onnx, a folder or a Hugging Face id.")
]
Samples = Annotated[
    list[str] | None,
    Option(
        "--samples",
        metavar="PATH...",
        help="Inputs: .npz, .npy or CSV files, texts, images or audio, or folders of them.",
    ),
]
Reports = Annotated[
    list[Path] | None,
    Option("--report", metavar="FILE", help="Also write a report: .json, .html, .md or JUnit .xml. Repeatable."),
]
Force = Annotated[bool, Option("--force", metavar=" ", help="Replace existing files.")]
_Config = Annotated[Path | None, Option("--config", metavar="FILE", help="Settings in TOML or JSON. Flags beat them.")]


def with_settings(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command `--config` and the flags of these settings. It gets their values as its argument `flags`."""
    options = {"config": _Config} | {
        name: _option(panel, name) for panel in _PANELS for name in _PANELS[panel] if name in names
    }

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(**values: Any) -> None:
            command(flags={name: values.pop(name) for name in options}, **values)

        own = [each for each in inspect.signature(command, eval_str=True).parameters.values() if each.name != "flags"]
        added = [
            Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=kind) for name, kind in options.items()
        ]
        vars(run)["__signature__"] = inspect.Signature([*own, *added])
        run.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
        return run

    return decorate


def _option(panel: str, setting: str) -> Any:
    (usage, help), default = _PANELS[panel][setting], getattr(OptimizationConfig(), setting)
    flag, _, metavar = usage.partition(" ")
    kind = (
        list[str]
        if isinstance(default, tuple | dict)
        else _NUMBERS.get(setting, str)
        if default is None
        else type(default)
    )
    shown = "on" if default is True else bool(default) and str(default)
    return Annotated[
        kind | None, Option(flag, metavar=metavar or " ", help=help, rich_help_panel=panel, show_default=shown)
    ]


def build_config(flags: Flags, **more: Any) -> OptimizationConfig:
    given = {name: value for name, value in {**flags, **more}.items() if value not in (None, [])}
    if "shapes" in given:
        sizes = _pairs(given["shapes"], r"\d+", "--shape takes NAME=N, such as sequence_length=128")
        given["shapes"] = {name: int(size) for name, size in sizes.items()}
    if "input_roles" in given:
        given["input_roles"] = _pairs(given["input_roles"], r"\w+", "--input-role takes GLOB=ROLE, such as pad=mask")
    file = given.pop("config", None)
    return OptimizationConfig.from_file(file, **given) if file else OptimizationConfig(**given)


def _pairs(texts: list[str], value_pattern: str, usage: str) -> dict[str, str]:
    pairs = {}
    for text in texts:
        name, _, value = map(str.strip, text.rpartition("="))
        if not name or not re.fullmatch(value_pattern, value):
            raise InputError(f"{usage}, not {text!r}.")
        pairs[name] = value
    return pairs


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
