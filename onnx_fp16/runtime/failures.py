"""Reads onnxruntime's error messages: what they say once the C++ is taken out, and which kind of failure they are."""

from __future__ import annotations

import re

from onnx_fp16.errors import GpuError, OnnxFp16Error, OutOfMemory, RunError
from onnx_fp16.runtime.memory import installed_bytes

_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : "  # The status code.
    r"|\S*/onnxruntime_src/\S+ [^(]*\([^)]*\)\S*( const)?( \[with .*?\] | )"  # The line and function that raised.
    r"| ?; GPU=-?\d+ ; hostname=.*?expr=[^\n]*"  # What follows the failure of a call to CUDA.
)
_NO_MEMORY = re.compile(
    r"Failed to allocate memory|bad_alloc|bad allocation|out of memory|ALLOC_FAILED|Cannot allocate memory"
    r"|MemoryError|Unable to allocate|CUDA failure 2:|pthread_create failed|can't start new thread",
    re.IGNORECASE,
)
_REQUEST = re.compile(r"requested buffer of size (\d+)")
_CUDA_FAULT = re.compile(r"(CUDA|CUBLAS|CUDNN|CURAND|CUFFT)(_FE)? (failure|error)|cudaError")
_NO_KERNEL = re.compile(r"Could not find an implementation|NOT_IMPLEMENTED|(ML|B)Float16.* not supported", re.I)


def failure(message: str, provider: str) -> OnnxFp16Error:
    """The exception that stands for one of onnxruntime's."""
    plain = " ".join(_NOISE.sub("", message).split()).rstrip(".")
    request = _REQUEST.search(message)
    # A request that no such machine could meet comes from a wrong shape, and so is the model's or the feed's fault.
    if not _NO_MEMORY.search(message) or (request and int(request[1]) > installed_bytes()):
        return RunError(plain)
    if provider in ("cpu", "arm64"):
        return OutOfMemory(plain)
    return GpuError("The GPU has too little memory for this model", is_too_small=True)


def spoils_the_process(message: str) -> bool:
    """After a fault such as an illegal access, all CUDA work in the process fails."""
    return bool(_CUDA_FAULT.search(message))


def lacks_a_kernel(error: RunError) -> bool:
    """Whether the provider has no code for some node. onnxruntime says so only of a graph whose types are right."""
    return bool(_NO_KERNEL.search(str(error)))
