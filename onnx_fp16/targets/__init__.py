"""What a conversion aims at: a half-precision type, and the runtime that is to compute in it.

All that the rest of the package knows about either comes from a `HalfType` or a `Target`.
"""

from functools import cache

from onnx_fp16.targets import arm64, cuda, tensorrt, webgpu
from onnx_fp16.targets.half import HALF_TYPES, HalfType
from onnx_fp16.targets.target import Target

__all__ = ["CUDA", "HalfType", "Target", "target_for"]

_RUNTIMES = {"cuda": cuda.target, "tensorrt": tensorrt.target, "webgpu": webgpu.target, "arm64": arm64.target}


@cache
def target_for(name: str, half_type: str) -> Target:
    return _RUNTIMES[name](HALF_TYPES[half_type])


CUDA = target_for("cuda", "float16")
"""The default."""
