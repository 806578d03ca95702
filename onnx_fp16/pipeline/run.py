"""What the stages of one run share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.errors import InputError, collect_warnings
from onnx_fp16.progress import Stopwatch
from onnx_fp16.runtime.session import release_worker
from onnx_fp16.storage.scratch import Scratch, scratch_space


@dataclass
class Run:
    config: OptimizationConfig
    scratch: Scratch
    warnings: list[str]
    notes: list[str] = field(default_factory=list)
    stage: Stopwatch = field(default_factory=Stopwatch)

    def note(self, line: str) -> None:
        if line not in self.notes:
            self.notes.append(line)


@contextmanager
def start_run(config: OptimizationConfig) -> Iterator[Run]:
    try:
        with scratch_space() as scratch, collect_warnings() as warnings:
            try:
                yield Run(config, scratch, warnings)
            finally:
                release_worker()
    except OSError as error:  # A full disk, as a rule, which any stage can run into.
        raise InputError(f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}.") from None


def checked_config(config: object) -> OptimizationConfig:
    if config is None:
        return OptimizationConfig()
    if not isinstance(config, OptimizationConfig):
        raise InputError(
            f"config must be an OptimizationConfig, not {type(config).__name__}. Pass samples as samples=."
        )
    return config
