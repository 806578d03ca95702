"""Finds out which provider really works, and what is missing if one does not."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import platform
import re
from dataclasses import dataclass

import numpy as np
import onnx.parser

from onnx_fp16.errors import GpuError, RunError
from onnx_fp16.runtime.executor import Executor, installation
from onnx_fp16.runtime.portable import Portable

DISTRIBUTIONS = ("onnxruntime", "onnxruntime-gpu")

# Only a Conv that runs shows that cuDNN is missing. Conv and MatMul call NVIDIA's libraries, which serve every GPU.
# Add and Cast launch onnxruntime's own kernels, which are built for some GPUs only.
_SELF_TEST = """<ir_version: 8, opset_import: ["": 17]>
self_test (float16[1,8,4,4] x, float16[8,8,1,1] w, float16[4,4] m) => (float[1,8,4,4] y) {
    features = Conv(x, w)
    product = MatMul(features, m)
    total = Add(product, x)
    y = Cast<to = 1>(total)
}"""
_LONG_SUM = """<ir_version: 8, opset_import: ["": 17]>
long_sum (float16[8,4096] x, float16[4096,8] w) => (float16[8,8] y) { y = MatMul(x, w) }"""
_SELF_TEST_SECONDS = 600


@dataclass(frozen=True)
class Health:
    runs: bool
    problem: str | None
    """A provider that runs can still have one: it may give wrong values."""


def self_test() -> tuple[onnx.ModelProto, dict[str, np.ndarray], np.ndarray]:
    """A small fp16 model, a feed and its result. With small whole numbers that is exact, in any order of summing."""
    rng = np.random.default_rng(0)
    x, w, m = (rng.integers(-3, 4, shape).astype(np.float16) for shape in ((1, 8, 4, 4), (8, 8, 1, 1), (4, 4)))
    expected = np.einsum("oc,nchw->nohw", w[:, :, 0, 0], x) @ m + x
    return onnx.parser.parse_model(_SELF_TEST), {"x": x, "w": w, "m": m}, expected


def check_health(provider: str) -> Health:
    """Run a small fp16 model whose result is known."""
    installed = installation()
    if provider == "cuda" and "CUDAExecutionProvider" not in installed.providers:
        missing = "this onnxruntime is built without CUDA; onnxruntime-gpu has it, on Linux and Windows."
        return Health(False, installation_problem() or missing)
    if provider == "webgpu" and not importlib.util.find_spec("onnxruntime_ep_webgpu"):
        return Health(False, 'its plugin is missing. In a clone of onnx-fp16, run: pip install ".[webgpu]"')
    if provider == "arm64" and not cpu_computes_in_half():
        return Health(False, "this machine's CPU provider computes fp16 products in fp32.")

    executor = Executor(provider, time_limit=_SELF_TEST_SECONDS)
    graph, feed, expected = self_test()
    model = Portable(graph.SerializeToString())
    try:
        with executor.open(model) as session:
            result = session.run(feed)["y"]
    except GpuError:
        return Health(False, "the GPU has no free memory. Stop what else is using it.")
    except RunError as error:
        return Health(False, _explain(executor, model, str(error), installed.cuda_version))
    if not np.array_equal(result, expected):
        return Health(True, f"the {provider} provider gives wrong values for a small Conv, MatMul and Add.")
    return Health(True, None)


def cpu_computes_in_half() -> bool:
    """Whether the CPU provider adds products up in fp16, as it does on most ARM64 chips. 4096 ones then make 2048."""
    if platform.machine().lower() not in ("arm64", "aarch64"):
        return False
    model, ones = onnx.parser.parse_model(_LONG_SUM).SerializeToString(), np.ones((4096, 8), np.float16)
    with Executor(as_deployed=True).open(Portable(model)) as session:
        return bool((session.run({"x": ones.T.copy(), "w": ones})["y"] != len(ones)).any())


def _explain(executor: Executor, model: Portable, error: str, cuda_version: str | None) -> str:
    """Why the self-test did not run, and what would help."""
    if executor.provider == "webgpu":
        return f"{error}. It needs a GPU driver with fp16 shaders, or Mesa's lavapipe."
    log = error + executor.log_of_opening(model)
    if re.search(r"CUDA failure 35\b|InsufficientDriver|driver version is insufficient", log):
        return (
            f"NVIDIA's driver is too old for this onnxruntime, which is built for CUDA {cuda_version}. CUDA 13 needs "
            'driver 580 or later. With an older one, run: pip install "onnxruntime-gpu[cuda,cudnn]==1.26.*"'
        )
    if re.search(r"CUDA failure 209\b|NoKernelImage|no kernel image", log):
        return (
            "this onnxruntime has no kernels for the GPU's compute capability. Install a build of onnxruntime-gpu "
            "for that GPU, or verify with --provider simulated."
        )
    if re.search(r"CUDA failure 100\b|no CUDA-capable device", log):
        return "CUDA finds no GPU. If there is one, check CUDA_VISIBLE_DEVICES, or a container's --gpus option."
    library = re.search(r"(lib[\w.]+\.so[\d.]*): cannot open|depends on \"([\w.]+)\"", log)
    if not library:
        return f"{error}."
    name = library[1] or library[2]
    if name.startswith(("libcuda.so", "nvcuda")):
        return f"{name} is missing, which comes with NVIDIA's driver."
    return (
        f"{name} is missing. This onnxruntime needs CUDA {cuda_version} and cuDNN 9; in a clone of "
        'onnx-fp16, pip install ".[cuda]" brings them.'
    )


def installed_runtimes() -> dict[str, str]:
    """Versions by distribution."""
    found = {}
    for name in DISTRIBUTIONS:
        try:
            found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return found


def installation_problem() -> str | None:
    if len(installed_runtimes()) < 2:
        return None
    return (
        "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other's files. Run: "
        "pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"
    )
