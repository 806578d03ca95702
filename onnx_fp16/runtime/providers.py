"""Finds out which provider really works, and chooses the one to verify on."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import re
import shutil
import subprocess
from dataclasses import dataclass

import numpy as np
import onnx.parser

from onnx_fp16.errors import InputError, RunError, warn
from onnx_fp16.runtime.executor import Executor, installation
from onnx_fp16.runtime.portable import Portable
from onnx_fp16.targets import CUDA, Target

DISTRIBUTIONS = ("onnxruntime", "onnxruntime-gpu")

# A CUDA session is made without cuDNN, and only a Conv that runs shows that it is missing.
_SELF_TEST = """<ir_version: 8, opset_import: ["": 17]>
self_test ({half}[1,8,4,4] x, {half}[8,8,1,1] w, {half}[4,4] m) => ({half}[1,8,4,4] y) {{
    features = Conv(x, w)
    y = MatMul(features, m)
}}"""
_SELF_TEST_SECONDS = 600


@dataclass(frozen=True)
class Backend:
    """Where converted models run on this machine."""

    method: str
    """`cuda`, `webgpu`, or `simulated` for the simulation on the CPU."""
    device: str
    version: str
    """Of onnxruntime."""
    fault: str | None = None
    """Set if the provider runs but computes nonsense, so that nothing may pass on it."""

    @property
    def provider(self) -> str:
        return "cpu" if self.method == "simulated" else self.method

    @property
    def for_candidates(self) -> Executor:
        """On CUDA a candidate runs as users will run it. The simulation needs every node left as it is."""
        return Executor(self.provider, as_deployed=self.method == "cuda")

    @property
    def for_references(self) -> Executor:
        if self.method == "cuda" and not self.fault:
            return Executor("cuda")
        return Executor("cpu")


@dataclass(frozen=True)
class Health:
    runs: bool
    problem: str | None
    """A provider that runs can still have one: it may give wrong values."""


def choose_backend(provider: str, target: Target) -> Backend:
    """`provider` is the setting. `auto` means the target's own if that works here, and else the simulation."""
    try:
        version = installation().version
    except RunError as error:
        raise InputError(f"onnxruntime does not load: {error}. {installation_problem() or ''}".strip()) from None
    simulated = Backend("simulated", "CPU", version)
    if provider == "simulated":
        return simulated
    method = target.provider if provider == "auto" else provider
    health = check_health(method, target)
    if provider == "auto" and health.problem:
        if gpu := nvidia_gpu():
            warn(f"The GPU ({gpu}) was not used, so fp16 is simulated: {health.problem} See `onnx-fp16 doctor`.")
        return simulated
    if not health.runs:
        raise InputError(f"The {method} provider does not work here: {health.problem} See `onnx-fp16 doctor`.")
    if method == "webgpu":
        return Backend(method, "WebGPU", version, health.problem)
    return Backend(method, nvidia_gpu() or "CUDA device 0", version, health.problem)


def check_health(provider: str, target: Target = CUDA) -> Health:
    """Run a Conv and a MatMul whose result is known, in the target's half type."""
    installed = installation()
    if provider == "cuda" and "CUDAExecutionProvider" not in installed.providers:
        missing = "this onnxruntime is built without CUDA; onnxruntime-gpu has it, on Linux and Windows."
        return Health(False, installation_problem() or missing)
    if provider == "webgpu" and not importlib.util.find_spec("onnxruntime_ep_webgpu"):
        return Health(False, 'its plugin is missing. In a clone of onnx-fp16, run: pip install ".[webgpu]"')

    executor = Executor(provider, time_limit=_SELF_TEST_SECONDS)
    model = Portable(onnx.parser.parse_model(_SELF_TEST.format(half=target.half.name)).SerializeToString())
    # With small whole numbers the result is exact, in whatever order it is summed.
    rng = np.random.default_rng(0)
    x, w, m = (rng.integers(-3, 4, shape).astype(target.half.dtype) for shape in ((1, 8, 4, 4), (8, 8, 1, 1), (4, 4)))
    try:
        with executor.open(model) as session:
            result = session.run({"x": x, "w": w, "m": m})["y"]
    except RunError as error:
        return Health(False, _explain(executor, model, str(error), installed.cuda_version))
    if not np.array_equal(result, np.einsum("oc,nchw->nohw", w[:, :, 0, 0], x) @ m):
        return Health(True, f"the {provider} provider gives wrong values for a small Conv and MatMul.")
    return Health(True, None)


def _explain(executor: Executor, model: Portable, error: str, cuda_version: str | None) -> str:
    """Why the self-test did not run, and what would help."""
    if executor.provider == "webgpu":
        return f"{error}. It needs a GPU driver with fp16 shaders, or Mesa's lavapipe."
    log = error + executor.log_of_opening(model)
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


def nvidia_gpu() -> str | None:
    """The name of the first NVIDIA GPU, if its driver reports one."""
    program = shutil.which("nvidia-smi")
    if not program:
        return None
    try:
        command = [program, "--query-gpu=name", "--format=csv,noheader"]
        names = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return names.partition("\n")[0].strip() or None
