"""Runs the fp32 model. With a GPU, the CPU decides whether a feed is valid before the GPU sees it.

CUDA's kernels do not check indices. Gather writes zeros for a bad one, and EmbedLayerNormalization reads past its
table, after which all CUDA work in the process may fail. The CPU provider raises, so it is asked first.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack

import numpy as np
from onnx import ModelProto

from onnx_fp16.errors import GpuError, RunError
from onnx_fp16.runtime.executor import Executor
from onnx_fp16.runtime.feeds import Feed, Outputs, Steps, arrays, one_at_a_time
from onnx_fp16.runtime.runner import Runner
from onnx_fp16.storage.scratch import Scratch
from onnx_fp16.targets import Target

_Bounds = list[tuple[int, int]]
"""The least and the greatest element of each integer tensor in a feed."""


class ReferenceRunner(ExitStack):
    """Raises `RunError` for a feed that is not valid, and `GpuError` where only the GPU refuses."""

    def __init__(
        self, model: ModelProto, cpu: Executor, gpu: Executor | None, target: Target, scratch: Scratch
    ) -> None:
        super().__init__()
        self.notes: list[str] = []
        self._valid: dict[object, list[_Bounds]] = defaultdict(list)
        """The feeds that the CPU took, by their shapes."""
        self._cpu: Runner | None = None
        self._gpu: Runner | None = None
        try:
            self._cpu = self.enter_context(Runner(model, cpu, target, scratch))
        except RunError:
            if gpu is None:
                raise
            self.notes.append("Only CUDA can run the fp32 model, so an index out of range in a sample goes unnoticed.")
        if gpu is None:
            return
        try:
            self._gpu = self.enter_context(Runner(model, gpu, target, scratch))
        except GpuError as error:
            self._do_without_gpu(error)
        except RunError as error:
            raise (GpuError(f"CUDA cannot load the fp32 model: {error}") if self._cpu else error) from None

    def run(self, feed: Feed, names: list[str] | None = None, time_limit: float | None = None) -> Outputs:
        if self._gpu:
            self._check_on_cpu(feed)
            try:
                return self._gpu.run(feed, names, time_limit)
            except GpuError as error:
                self._do_without_gpu(error)
            except RunError as error:
                if not self._cpu:
                    raise
                self._cpu.run(feed, names, time_limit)
                raise GpuError(f"CUDA refuses a sample that the CPU runs: {error}") from None
        assert self._cpu
        return self._cpu.run(feed, names, time_limit)

    @property
    def in_segments(self) -> Runner | None:
        """The runner, if it gains from being given many feeds at once."""
        return self._cpu_alone if self._cpu_alone and self._cpu_alone.is_in_segments else None

    def run_each(self, feeds: Iterable[Feed]) -> Iterator[Outputs]:
        return self._cpu_alone.run_each(feeds) if self._cpu_alone else map(self.run, feeds)

    def run_steps(self, feed: Feed, steps: Steps) -> tuple[Feed, list[Outputs]]:
        return self._cpu_alone.run_steps(feed, steps) if self._cpu_alone else one_at_a_time(self.run, feed, steps)

    @property
    def _cpu_alone(self) -> Runner | None:
        """The CPU's runner, unless a GPU gives the answers."""
        return None if self._gpu else self._cpu

    def _check_on_cpu(self, feed: Feed) -> None:
        """A feed need not be checked if one of the same shapes, with integers that enclose its own, was valid."""
        tensors = [array for name in sorted(feed) for array in arrays(feed[name])]
        bounds = [(int(each.min()), int(each.max())) for each in tensors if each.dtype.kind in "iub" and each.size]
        earlier = self._valid[tuple(sorted(feed)), tuple(np.shape(each) for each in tensors)]
        if self._cpu and not any(_encloses(valid, bounds) for valid in earlier):
            self._cpu.run(feed)
            earlier.append(bounds)

    def _do_without_gpu(self, error: GpuError) -> None:
        """The candidate is half the size, and may still fit. But the two providers draw different random numbers."""
        if not self._cpu or self._cpu.is_random:
            raise error
        if self._gpu:
            self._gpu.close()
        self._gpu = None
        self.notes.append("The GPU has too little memory for the fp32 model, so the reference ran on the CPU.")


def _encloses(outer: _Bounds, inner: _Bounds) -> bool:
    pairs = zip(outer, inner, strict=True)
    return all(low <= own_low and own_high <= high for (low, high), (own_low, own_high) in pairs)
