"""`onnx-fp16 inspect`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from onnx_fp16.cli.progress import showing_progress
from onnx_fp16.cli.terminal import CHECK_FAILED, print_result, say


def inspect(
    model: Annotated[
        str, Argument(metavar="MODEL", help="An .onnx file from any converter, a folder of them, or an hf:// address.")
    ],
    as_json: Annotated[bool, Option("--json", help="Print everything, as JSON.")] = False,
    assert_no_fp32_weights: Annotated[
        bool, Option("--assert-no-fp32-weights", help="Exit with 1 if a weight is stored in fp32.")
    ] = False,
) -> None:
    """Show what in a model is fp16 and what is not, without running it."""
    from onnx_fp16.precision.inspection import inspect_model
    from onnx_fp16.report.inspection import FolderInspection
    from onnx_fp16.storage.fetch import converted_graphs, is_folder_source
    from onnx_fp16.storage.reader import load
    from onnx_fp16.storage.scratch import scratch_space

    is_folder = is_folder_source(model)
    files: Mapping[str, str | Path] = converted_graphs(model) if is_folder else {model: model}
    with scratch_space() as scratch, showing_progress():
        graphs = {name: inspect_model(load(file, scratch)) for name, file in files.items()}
    found = FolderInspection(graphs) if is_folder else graphs[model]
    print_result(found.to_json().rstrip() if as_json else found.to_text())

    failed = [graph for graph in graphs.values() if graph.fp32_weights and assert_no_fp32_weights]
    for graph in failed:
        left = graph.fp32_weights
        say(f"FAILED: {graph.model} stores weights in fp32: {len(left)}, the largest being {left[0].name!r}.")
    if failed:
        raise Exit(CHECK_FAILED)
