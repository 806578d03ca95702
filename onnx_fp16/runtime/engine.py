"""Builds a TensorRT engine from a file, for the range of shapes that the samples have, and runs it on a GPU."""

from __future__ import annotations

import importlib.metadata
import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from onnx_fp16 import environment
from onnx_fp16.errors import InputError, RunError, warn
from onnx_fp16.graph.flow import Flow
from onnx_fp16.report import Engine
from onnx_fp16.runtime.external import ExternalRunner
from onnx_fp16.runtime.gpu import nvidia_gpu
from onnx_fp16.runtime.profiles import Profile, size_inputs
from onnx_fp16.runtime.providers import self_test
from onnx_fp16.storage.reader import load
from onnx_fp16.storage.scratch import Scratch
from onnx_fp16.storage.writer import write

_BUILDER = Path(__file__).with_name("engine_builder.py")
_BUILD_SECONDS = 3600


def builder_version() -> str | None:
    """Of TensorRT for RTX. None if the `tensorrt` extra is not installed."""
    names = importlib.metadata.packages_distributions()
    if "tensorrt_rtx_bindings" not in names or "tensorrt_rtx_libs" not in names:
        return None
    return importlib.metadata.version(names["tensorrt_rtx_bindings"][0])


def build(file: Path, source: Flow, profiles: Sequence[Profile], scratch: Scratch) -> Engine:
    """Build an engine if the builder is installed. Raises `RunError` if only the fp32 `source` would give one."""
    version = builder_version()
    built = _first_that_builds(file, profiles, scratch) if version else profiles[0]
    if isinstance(built, str):
        write(source.model, in_fp32 := scratch.folder / "source.onnx")
        if isinstance(cause := _first_that_builds(in_fp32, profiles, scratch), str):
            raise InputError(f"TensorRT cannot take the model, even in fp32: {cause}.")
        raise RunError(built)
    varying = [
        value.name
        for value in source.model.graph.input
        if any(axis.dim_value <= 0 for axis in value.type.tensor_type.shape.dim)
    ]
    shapes = {name: built.shapes[name] for name in varying if name in built.shapes}
    shapes |= {name: built.values[name] for name in size_inputs(source) if name in built.values}
    # The parser renames an input that is also an output.
    named = {"__" * (name in source.outputs) + name: bounds for name, bounds in shapes.items()}
    return Engine(version and f"TensorRT for RTX {version}", named)


def runner_on_gpu(tf32: bool, scratch: Scratch) -> ExternalRunner | None:
    """What runs an engine, if this machine has the builder and a GPU on which a small engine gives the right values."""
    if not (builder_version() and (gpu := nvidia_gpu())):
        return None
    words = [sys.executable, "-P", str(_BUILDER), "run" if tf32 else "run-without-tf32"]
    runner = ExternalRunner(words, "tensorrt", "TensorRT's engine", environment.for_a_child())
    model, feed, expected = self_test()
    write(model, path := scratch.folder / "self_test.onnx")
    try:
        with runner.run(load(path, scratch), [feed], scratch.folder) as (written,), np.load(written) as outputs:
            if np.array_equal(outputs["y"], expected):
                return runner
        problem = "it gives wrong values for a small Conv, MatMul and Add."
    except (InputError, RunError) as error:
        problem = str(error).splitlines()[-1]
    warn(f"No engine was run on the GPU ({gpu}), so its values are simulated: {problem}")
    return None


def _first_that_builds(model: Path, profiles: Sequence[Profile], scratch: Scratch) -> Profile | str:
    """The first profile with which an engine is built, or else why none is."""
    request, result = scratch.folder / "profiles.json", scratch.folder / "engine.json"
    by_input = [
        {name: {"shapes": shapes, "values": profile.values.get(name)} for name, shapes in profile.shapes.items()}
        for profile in profiles
    ]
    request.write_text(json.dumps(by_input))
    result.unlink(missing_ok=True)
    command: list[str | Path] = [sys.executable, "-P", _BUILDER, "build", model, request, result]
    try:
        ended = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_BUILD_SECONDS)
    except subprocess.TimeoutExpired:
        return f"it had not finished after {_BUILD_SECONDS} seconds"
    if not result.exists():
        last_words = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return f"it ended with status {ended.returncode}: {last_words}"
    found = json.loads(result.read_bytes())
    return profiles[found["profile"]] if "profile" in found else " ".join(found["error"].split()).rstrip(".")
