"""onnxconverter-common's functions and modules, on this package's engine. docs/migrating.md lists the differences."""

from onnx_fp16.compat import auto_mixed_precision, auto_mixed_precision_model_path, float16
from onnx_fp16.compat.auto_mixed_precision import auto_convert_mixed_precision
from onnx_fp16.compat.auto_mixed_precision_model_path import auto_convert_mixed_precision_model_path
from onnx_fp16.compat.float16 import (
    DEFAULT_OP_BLOCK_LIST,
    convert_float_to_float16,
    convert_float_to_float16_model_path,
    convert_np_to_float16,
    convert_tensor_float_to_float16,
)

__all__ = [
    "DEFAULT_OP_BLOCK_LIST",
    "auto_convert_mixed_precision",
    "auto_convert_mixed_precision_model_path",
    "auto_mixed_precision",
    "auto_mixed_precision_model_path",
    "convert_float_to_float16",
    "convert_float_to_float16_model_path",
    "convert_np_to_float16",
    "convert_tensor_float_to_float16",
    "float16",
]
