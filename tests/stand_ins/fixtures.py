"""Machines with and without CUDA. onnxruntime's worker starts anew whenever the environment changes."""

import ctypes.util
import functools
import importlib.metadata
import multiprocessing
import os
import shutil
from concurrent.futures import ProcessPoolExecutor

import pytest

from onnx_fp16.runtime.executor import release_worker
from onnx_fp16.runtime.providers import check_health
from tests.stand_ins.build import UnsupportedError, build

GPU_NAME = "NVIDIA Imaginary 9000"


@functools.cache
def _real_libraries():
    """Wheels would be loaded beside the stand-ins, and the system's in place of one that is meant to be missing."""
    packages = (found.name for found in importlib.metadata.distributions())
    wheels = [name for name in packages if name.replace("_", "-").startswith(("nvidia-cuda-runtime", "nvidia-cudnn"))]
    return wheels or [name for name in ("cuda", "cublasLt", "cudnn") if ctypes.util.find_library(name)]


@pytest.fixture(scope="session")
def stand_in_folder(tmp_path_factory):
    if real := _real_libraries():
        pytest.skip(f"real NVIDIA libraries are installed ({real[0]})")
    try:
        return build(tmp_path_factory.mktemp("stand_ins"))
    except UnsupportedError as error:
        pytest.skip(str(error))


@pytest.fixture
def stand_ins(stand_in_folder, tmp_path, monkeypatch):
    """Call it to put the stand-ins in reach, without the libraries that match the globs."""

    def install(*missing):
        folder = shutil.copytree(stand_in_folder, tmp_path / "libraries", ignore=shutil.ignore_patterns(*missing))
        monkeypatch.setenv("LD_LIBRARY_PATH", str(folder), prepend=os.pathsep)

    yield install
    release_worker()


@pytest.fixture(scope="module")
def over_stand_ins(stand_in_folder):
    """Calls a function in a process that finds the stand-ins."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LD_LIBRARY_PATH", str(stand_in_folder), prepend=os.pathsep)
            pool.submit(int).result()  # Starts the process.
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


@pytest.fixture
def listed_gpu(tmp_path, monkeypatch):
    """An nvidia-smi that lists one GPU."""
    program = tmp_path / "bin" / "nvidia-smi"
    program.parent.mkdir()
    program.write_text(f"#!/bin/sh\necho '{GPU_NAME}'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent), prepend=os.pathsep)
    return GPU_NAME


@pytest.fixture(scope="session")
def real_gpu():
    problem = check_health("cuda").problem
    release_worker()
    if problem:
        pytest.skip(f"CUDA does not work here: {problem}")
