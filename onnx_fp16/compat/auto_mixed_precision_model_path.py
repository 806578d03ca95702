"""onnxconverter-common's module of this name."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx

from onnx_fp16 import files
from onnx_fp16.compat.auto_mixed_precision import Validator, converted_to_pass
from onnx_fp16.compat.conversion import opened
from onnx_fp16.errors import InputError
from onnx_fp16.storage.staging import OUTPUT, publish_folder, staged
from onnx_fp16.storage.writer import write

_RTOL, _ATOL = 1e-3, 1e-5


def auto_convert_mixed_precision_model_path(
    source_model_path: str | os.PathLike[str],
    input_feed: Mapping[str, Any],
    target_model_path: str | os.PathLike[str],
    provider: Any,
    location: str | None = None,
    customized_validate_func: Validator | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    keep_io_types: bool = True,
    verbose: bool = False,
) -> None:
    """As `auto_convert_mixed_precision`, from one file to another. With a `location`, the weights go into that file.

    Candidates run on CUDA or in simulated fp16 whatever `provider` says, since a CPU would hide their overflow.
    """
    target = Path(target_model_path)
    if (location and Path(location).name != location) or location == target.name:
        raise InputError(f"location must be the plain name of a file beside the model, not {location!r}.")
    if customized_validate_func is None:
        rtol, atol = _RTOL if rtol is None else rtol, _ATOL if atol is None else atol
    with files.register(force=True), opened(source_model_path, keep_io_types) as (workspace, source):
        for name in filter(None, (target.name, location)):
            files.reserve(target.with_name(name), OUTPUT)
        converted = converted_to_pass(
            workspace, source, input_feed, (customized_validate_func, rtol, atol), keep_io_types
        )
        with staged(target.parent, target.name) as staging:
            if location:
                onnx.save(converted, staging / target.name, save_as_external_data=True, location=location)
            else:
                for tensor in converted.graph.initializer:  # It may be larger than one protobuf can be.
                    workspace.scratch.spill(tensor)
                write(converted, staging / target.name)
            publish_folder(staging, target.parent, OUTPUT)
