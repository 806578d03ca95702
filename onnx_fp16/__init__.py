"""Convert fp32 models to fp16 ONNX, and verify that they give the same answers."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnx_fp16.config import OptimizationConfig
    from onnx_fp16.errors import ConversionWarning, InputError, OnnxFp16Error, VerificationError
    from onnx_fp16.evaluation import Evaluation, evaluate, pad_batch
    from onnx_fp16.pipeline import optimize, verify
    from onnx_fp16.report import FolderReport, Report

__all__ = [
    "ConversionWarning",
    "Evaluation",
    "FolderReport",
    "InputError",
    "OnnxFp16Error",
    "OptimizationConfig",
    "Report",
    "VerificationError",
    "evaluate",
    "optimize",
    "pad_batch",
    "verify",
]

# Imported on first use, so that the command starts without onnx.
_HOMES = {
    "config": ("OptimizationConfig",),
    "errors": ("ConversionWarning", "InputError", "OnnxFp16Error", "VerificationError"),
    "evaluation": ("Evaluation", "evaluate", "pad_batch"),
    "pipeline": ("optimize", "verify"),
    "report": ("FolderReport", "Report"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
