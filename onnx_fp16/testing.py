"""Assertions for your own tests."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from onnx_fp16.config import OptimizationConfig, matches
from onnx_fp16.errors import InputError, RunError, VerificationError
from onnx_fp16.graph.canonical import canonicalise
from onnx_fp16.interface.conform import conform
from onnx_fp16.pipeline import verify
from onnx_fp16.pipeline.workspace import checked_config, open_workspace
from onnx_fp16.precision.census import fp32_weights, half_type_of, weights, why_attributes_stay
from onnx_fp16.report.text import size_text
from onnx_fp16.runtime.backends import Backend
from onnx_fp16.runtime.runner import Runner
from onnx_fp16.samples.given import SampleSource
from onnx_fp16.storage.fetch import converted_graphs, is_folder_source
from onnx_fp16.storage.reader import ModelSource, load
from onnx_fp16.storage.scratch import scratch_space
from onnx_fp16.targets import CUDA

__all__ = ["assert_no_fp32_weights", "assert_outputs_close", "simulated_session"]

_LISTED = 20


def assert_no_fp32_weights(model: ModelSource, allow: str | Iterable[str] = ()) -> None:
    """Fail if the model, or any graph in a folder, stores an fp32 tensor of more than one element, anywhere.

    Inputs that ONNX defines as fp32 do not count, nor do the names that a glob in `allow` matches.
    """
    __tracebackhide__ = True
    globs = [allow] if isinstance(allow, str) else list(allow)
    graphs = list(converted_graphs(str(model)).values()) if is_folder_source(model) else [model]
    lines = [line for graph in graphs for line in _fp32_weight_lines(graph, globs)]
    if lines:
        raise AssertionError("\n".join(lines))


def _fp32_weight_lines(model: ModelSource, globs: list[str]) -> Iterator[str]:
    with scratch_space() as scratch:
        loaded = load(model, scratch)
        stored = weights(loaded.model, half_type_of(loaded.model) or CUDA.half)
    left = [weight for weight in fp32_weights(stored) if not matches(weight.name, globs)]
    if left:
        yield f"{loaded.name} has {len(left)} fp32 weights, {size_text(4 * sum(w.size for w in left))} in all:"
        yield from (f"  {size_text(4 * weight.size):>9}  {weight.name!r}" for weight in left[:_LISTED])
    if len(left) > _LISTED:
        yield f"  and {len(left) - _LISTED} smaller ones"
    if cause := why_attributes_stay(left):
        yield f"{cause} `allow` takes their names."
    elif left:
        yield "The report of `optimize` says why each stayed. --weights-precision float16 stores all of them in fp16."


def assert_outputs_close(
    reference: Any,
    candidate: ModelSource,
    samples: SampleSource | None = None,
    tolerance: float | None = None,
    *,
    config: OptimizationConfig | None = None,
) -> Any:
    """Fail unless `verify` passes, and return its report. `tolerance` beats the config's, which is 1e-2 by default."""
    __tracebackhide__ = True
    config = checked_config(config)
    try:
        return verify(
            reference, candidate, config if tolerance is None else replace(config, tolerance=tolerance), samples=samples
        )
    except VerificationError as error:
        raise AssertionError(str(error)) from None


class _SimulatedSession:
    def __init__(self, runner: Runner, model: Any) -> None:
        self._runner, self._model = runner, model

    def run(self, output_names: list[str] | None, feed: dict[str, Any]) -> list[Any]:
        """As `onnxruntime.InferenceSession.run`."""
        return list(self._runner.run(conform(feed, self._model), output_names).values())

    def get_input_names(self) -> list[str]:
        return [value.name for value in self._model.graph.input]

    def get_output_names(self) -> list[str]:
        return [value.name for value in self._model.graph.output]


@contextmanager
def simulated_session(model: ModelSource) -> Iterator[_SimulatedSession]:
    """Run a model on the CPU with fp16's overflow and rounding, which a plain CPU session hides."""
    with open_workspace(OptimizationConfig()) as workspace:
        loaded = load(model, workspace.scratch)
        canonical = canonicalise(loaded).model
        target = workspace.for_half_type(half_type_of(canonical)).target
        try:
            with Backend(target, workspace.scratch).open(canonical) as runner:
                yield _SimulatedSession(runner, canonical)
        except RunError as error:
            raise InputError(f"{loaded.name}: {error}.") from None
