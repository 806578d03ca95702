"""Torch modules and Hugging Face checkpoints to fp32 ONNX. Importing this does not import torch."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.libraries import EXPORTING, require
from onnx_fp16.samples.lazy_feeds import LazyFeeds
from onnx_fp16.storage.scratch import Scratch

if TYPE_CHECKING:
    import torch

__all__ = ["export_module"]


def export_module(
    module: torch.nn.Module,
    samples: Any,
    scratch: Scratch,
    config: OptimizationConfig | None = None,
    input_names: Sequence[str] = (),
) -> tuple[Path, LazyFeeds]:
    """Write `module` as an fp32 file in `scratch`, and give its path and `samples` as its feeds.

    A sample may also call the arguments by `input_names`, in their order. Unless `config.verify` is off, an export that
    differs from torch raises VerificationError.
    """
    require("Exporting a torch module", *EXPORTING)
    from onnx_fp16.export import torch_module

    return torch_module.export(module, samples, scratch, config or OptimizationConfig(), input_names)
