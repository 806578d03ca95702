"""The result of a run as data. The modules beside this one give it a form."""

from onnx_fp16.report.data import (
    Excuse,
    FolderReport,
    KeptNode,
    Layer,
    OutputError,
    ProbeResult,
    Report,
    RescaledNode,
    Stepwise,
)

__all__ = [
    "Excuse",
    "FolderReport",
    "KeptNode",
    "Layer",
    "OutputError",
    "ProbeResult",
    "Report",
    "RescaledNode",
    "Stepwise",
]
