"""What a conversion aims at: a half-precision type, and the runtime that is to compute in it.

All that the rest of the package knows about either comes from a `HalfType` or a `Target`.
"""

from onnx_fp16.targets.cuda import CUDA
from onnx_fp16.targets.half import HalfType
from onnx_fp16.targets.target import Target

__all__ = ["CUDA", "HalfType", "Target"]
