"""A model's quality on the user's own task, and batches padded for fp16 kernels."""

from onnx_fp16.evaluation.padding import pad_batch
from onnx_fp16.evaluation.result import Evaluation
from onnx_fp16.evaluation.stages import evaluate

__all__ = ["Evaluation", "evaluate", "pad_batch"]
