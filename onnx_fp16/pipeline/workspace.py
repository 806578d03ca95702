"""What the stages of one call share."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from onnx_fp16 import files
from onnx_fp16.config import OptimizationConfig
from onnx_fp16.errors import InputError, OutOfMemory, collect_warnings
from onnx_fp16.progress import Stopwatch
from onnx_fp16.runtime.backends import allowed_backends
from onnx_fp16.runtime.executor import release_worker
from onnx_fp16.runtime.external import ExternalRunner
from onnx_fp16.storage.scratch import Scratch, scratch_space
from onnx_fp16.targets import HalfType, Target, target_for


@dataclass(frozen=True)
class Workspace:
    config: OptimizationConfig
    target: Target
    scratch: Scratch
    warnings: list[str]
    """Those that have been given so far."""
    stage: Stopwatch = field(default_factory=Stopwatch)

    def for_half_type(self, half: HalfType | None) -> Workspace:
        """For a model that is converted already, whose own half type overrules the setting."""
        if half is None or half is self.target.half:
            return self
        config = replace(self.config, half_type=half.name, output_dtype=None)
        return replace(self, config=config, target=target_for(config.target, half.name))


@contextmanager
def open_workspace(config: OptimizationConfig) -> Iterator[Workspace]:
    try:
        with scratch_space() as scratch, collect_warnings() as warnings:
            try:
                yield Workspace(config, target_for(config.target, config.half_type), scratch, warnings)
            finally:
                release_worker()
    except OSError as error:  # A full disk, as a rule, which any stage can run into.
        place = f": {error.filename}" if error.filename else ""
        raise InputError(f"{error.strerror or error}{place}.") from None
    except MemoryError:
        raise OutOfMemory("There is too little memory to go on.") from None


def check_settings(config: OptimizationConfig) -> None:
    """Before any slow work, refuse a provider that does not fit the target, and note the files that are named."""
    allowed_backends(config.provider, target_for(config.target, config.half_type))
    if config.runner is not None:
        if not config.verify:
            raise InputError("--runner makes the last check, and --no-verify leaves every check out. Give only one.")
        files.note_read(*(word for word in ExternalRunner.of(config.runner).words if os.path.isfile(word)))  # noqa: PTH113
    files.note_read(*(Path(library).expanduser() for library in config.op_libraries))


def checked_config(config: object) -> OptimizationConfig:
    if config is None:
        return OptimizationConfig()
    if not isinstance(config, OptimizationConfig):
        raise InputError(
            f"config must be an OptimizationConfig, not {type(config).__name__}. Pass samples as samples=."
        )
    return config
