"""What the stages of one call share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.errors import InputError, collect_warnings
from onnx_fp16.progress import Stopwatch
from onnx_fp16.runtime.executor import release_worker
from onnx_fp16.storage.scratch import Scratch, scratch_space
from onnx_fp16.targets import CUDA, Target


@dataclass(frozen=True)
class Workspace:
    config: OptimizationConfig
    target: Target
    scratch: Scratch
    warnings: list[str]
    """Those that have been given so far."""
    stage: Stopwatch = field(default_factory=Stopwatch)


@contextmanager
def open_workspace(config: OptimizationConfig) -> Iterator[Workspace]:
    try:
        with scratch_space() as scratch, collect_warnings() as warnings:
            try:
                yield Workspace(config, CUDA, scratch, warnings)
            finally:
                release_worker()
    except OSError as error:  # A full disk, as a rule, which any stage can run into.
        place = f": {error.filename}" if error.filename else ""
        raise InputError(f"{error.strerror or error}{place}.") from None


def checked_config(config: object) -> OptimizationConfig:
    if config is None:
        return OptimizationConfig()
    if not isinstance(config, OptimizationConfig):
        raise InputError(
            f"config must be an OptimizationConfig, not {type(config).__name__}. Pass samples as samples=."
        )
    return config
