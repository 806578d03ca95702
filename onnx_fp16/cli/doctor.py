"""`onnx-fp16 doctor`."""

from __future__ import annotations

import platform
from collections.abc import Iterator

from onnx_fp16.cli.terminal import print_result
from onnx_fp16.report.tables import printable


def doctor() -> None:
    """Say where fp16 can run on this machine, and what is missing."""
    for label, text in _findings():
        print_result(printable(f"{label:<17}{text}"))


def _findings() -> Iterator[tuple[str, str]]:
    from importlib.metadata import version

    from onnx_fp16.errors import RunError
    from onnx_fp16.runtime import providers
    from onnx_fp16.runtime.engine import builder_version
    from onnx_fp16.runtime.gpu import nvidia_gpu

    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    yield from ((name, version(name)) for name in ("onnx-fp16", "onnx"))
    yield from providers.installed_runtimes().items()
    if problem := providers.installation_problem():
        yield "Problem", problem
    yield "NVIDIA GPU", nvidia_gpu() or "none found (nvidia-smi is missing, or lists none)"
    try:
        cuda, webgpu = providers.check_health("cuda"), providers.check_health("webgpu")
    except RunError as error:
        yield "Problem", f"onnxruntime does not load: {error}"
        return
    for label, health in (("CUDA provider", cuda), ("WebGPU provider", webgpu)):
        yield label, f"does not work: {health.problem}" if health.problem else "works"
    yield "CPU provider", "computes fp16 in fp16" if providers.cpu_computes_in_half() else "computes fp16 in fp32"
    yield "TensorRT builder", builder_version() or "not installed; the tensorrt extra has it"
    yield "Verification", "will simulate fp16 on the CPU" if cuda.problem else "will run on CUDA"
