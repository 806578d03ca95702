"""Torch modules and Hugging Face checkpoints to fp32 ONNX. Importing this does not import torch."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnx_fp16.libraries import EXPORTING, require

if TYPE_CHECKING:
    import numpy as np
    import torch

__all__ = ["export_module"]


def export_module(
    module: torch.nn.Module, samples: Any, folder: Path, *, verify: bool = True, opset: int | None = None
) -> tuple[Path, list[dict[str, np.ndarray]]]:
    """Write `module` as an fp32 file in `folder`, and give its path and `samples` as its feeds.

    With `verify`, an export that differs from torch raises VerificationError.
    """
    require("Exporting a torch module", *EXPORTING)
    from onnx_fp16.export import torch_module

    return torch_module.export(module, samples, folder / "model.onnx", verify=verify, opset=opset)
