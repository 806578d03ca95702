"""The result of a run as data. The modules beside this one give it a form."""

from onnx_fp16.report.data import (
    Declined,
    Engine,
    Excuse,
    FolderReport,
    KeptNode,
    Layer,
    OutputError,
    Picture,
    ProbeResult,
    Report,
    RescaledNode,
    Stepwise,
)

__all__ = [
    "Declined",
    "Engine",
    "Excuse",
    "FolderReport",
    "KeptNode",
    "Layer",
    "OutputError",
    "Picture",
    "ProbeResult",
    "Report",
    "RescaledNode",
    "Stepwise",
]
