"""`onnx-fp16 inspect`."""

from __future__ import annotations

import sys
from typing import Annotated

from typer import Argument, Exit, Option

from onnx_fp16.cli.terminal import CHECK_FAILED, print_result, showing_progress
from onnx_fp16.report.text import printable


def inspect(
    model: Annotated[str, Argument(metavar="MODEL", help="An .onnx file from any converter, or an hf:// address.")],
    as_json: Annotated[bool, Option("--json", help="Print everything, as JSON.")] = False,
    assert_no_fp32_weights: Annotated[
        bool, Option("--assert-no-fp32-weights", help="Exit with 1 if a weight is stored in fp32.")
    ] = False,
) -> None:
    """Show what in a model is fp16 and what is not, without running it."""
    from onnx_fp16.precision.inspection import inspect_model
    from onnx_fp16.storage.reader import load
    from onnx_fp16.storage.scratch import scratch_space
    from onnx_fp16.targets import CUDA

    with scratch_space() as scratch, showing_progress():
        found = inspect_model(load(model, scratch), CUDA)
    print_result(found.to_json().rstrip() if as_json else found.to_text())
    if assert_no_fp32_weights and (left := found.fp32_weights):
        message = f"FAILED: {found.model} stores weights in fp32: {len(left)}, the largest being {left[0].name!r}."
        print(printable(message), file=sys.stderr)
        raise Exit(CHECK_FAILED)
