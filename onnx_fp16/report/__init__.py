"""The result of a run as data. The modules beside this one give it a form."""

from onnx_fp16.report.data import FolderReport, KeptNode, Layer, OutputError, Report, RescaledNode

__all__ = ["FolderReport", "KeptNode", "Layer", "OutputError", "Report", "RescaledNode"]
