"""The result of a run as data. The modules beside this one give it a form."""

from onnx_fp16.report.data import (
    Declined,
    Dropped,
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
    RowBin,
    RowError,
    Stepwise,
    Unseen,
)

__all__ = [
    "Declined",
    "Dropped",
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
    "RowBin",
    "RowError",
    "Stepwise",
    "Unseen",
]
