"""onnxconverter-common's module of this name. The functions for single arrays and tensors are the library's own."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterable
from dataclasses import replace

from onnx import ModelProto
from onnxconverter_common.float16 import DEFAULT_OP_BLOCK_LIST, convert_np_to_float16, convert_tensor_float_to_float16

from onnx_fp16.compat.conversion import advice, converted_in_memory, opened, require_proto
from onnx_fp16.errors import CannotBeRun, InputError, warn
from onnx_fp16.pipeline.check import NOTHING_SHOWN
from onnx_fp16.pipeline.workspace import Workspace
from onnx_fp16.storage.reader import Loaded
from onnx_fp16.targets.half import FLOAT16
from onnx_fp16.verification.evidence import NOISE_WARNING

__all__ = [
    "DEFAULT_OP_BLOCK_LIST",
    "convert_float_to_float16",
    "convert_float_to_float16_model_path",
    "convert_np_to_float16",
    "convert_tensor_float_to_float16",
]

_MIN_POSITIVE, _MAX_FINITE = 1e-7, 1e4


def convert_float_to_float16(
    model: ModelProto,
    min_positive_val: float = _MIN_POSITIVE,
    max_finite_val: float = _MAX_FINITE,
    keep_io_types: bool | Iterable[str] = False,
    disable_shape_infer: bool = False,
    op_block_list: Iterable[str] | None = None,
    node_block_list: Iterable[str] | None = None,
    check_fp16_ready: bool = True,
) -> ModelProto:
    """An fp16 copy of `model`, which has been measured, repaired and checked on synthetic input.

    `keep_io_types` may list the inputs and outputs to keep. Weights are rounded and never clamped, and
    no shapes are inferred, so the two limits and `disable_shape_infer` change nothing.
    """
    require_proto(model)
    _warn_of_clamping(min_positive_val, max_finite_val)
    with opened(model, keep_io_types, op_block_list, node_block_list, check_fp16_ready) as (workspace, source):
        return _checked_on_synthetic_input(workspace, source, keep_io_types)


def convert_float_to_float16_model_path(
    model_path: str | os.PathLike[str],
    min_positive_val: float = _MIN_POSITIVE,
    max_finite_val: float = _MAX_FINITE,
    keep_io_types: bool | Iterable[str] = False,
) -> ModelProto:
    """As `convert_float_to_float16`, for a file of any size. Only the fp16 weights are held in memory."""
    _warn_of_clamping(min_positive_val, max_finite_val)
    with opened(model_path, keep_io_types) as (workspace, source):
        return _checked_on_synthetic_input(workspace, source, keep_io_types)


def _warn_of_clamping(min_positive_val: float, max_finite_val: float) -> None:
    """Most callers who set these widen them, and get what they wanted."""
    if min_positive_val > _MIN_POSITIVE or (max_finite_val != _MAX_FINITE and max_finite_val < FLOAT16.largest):
        warn("min_positive_val and max_finite_val have no effect: a weight that fp16 cannot hold stays in fp32.")


def _checked_on_synthetic_input(workspace: Workspace, source: Loaded, keep_io_types: object) -> ModelProto:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", re.escape(NOISE_WARNING))  # These functions take no samples.
            converted, report = converted_in_memory(workspace, source)
    except CannotBeRun as error:
        cause = str(error).partition(". ")[0]
        warn(f"The result is unverified, and may overflow. {cause}. auto_convert_mixed_precision takes a real input.")
        return converted_in_memory(replace(workspace, config=replace(workspace.config, verify=False)), source)[0]
    if report.failures == [NOTHING_SHOWN]:
        warn("The result is unverified: synthetic input gave no output. Try auto_convert_mixed_precision.")
    elif report.failures:
        raise InputError(f"The fp16 model could not be mended. {report.failures[0]}{advice(keep_io_types)}")
    return converted
