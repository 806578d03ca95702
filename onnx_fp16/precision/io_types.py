"""Decides which of a model's fp32 inputs and outputs become fp16."""

from __future__ import annotations

from onnx_fp16.config import OptimizationConfig, matches, unmatched
from onnx_fp16.errors import warn
from onnx_fp16.graph.flow import Flow
from onnx_fp16.graph.io import cache_pairs
from onnx_fp16.graph.types import FLOAT


def half_io(flow: Flow, config: OptimizationConfig) -> frozenset[str]:
    names = sorted(flow.inputs | flow.outputs)
    warn(*unmatched("half_io", config.half_io, "input or output", names))
    floats = {name for name in names if flow.types.get(name) == FLOAT}
    named = {name for name in floats if matches(name, config.half_io)}
    half_inputs = config.fp16 and not config.keep_io_types
    half_outputs = config.output_dtype != "float32" if config.output_dtype else half_inputs

    chosen = set(named)
    if half_inputs:
        chosen |= floats & flow.inputs
    if half_outputs:
        chosen |= floats - flow.inputs  # An input that is returned as it is has one name, and so one type.
    # What one step returns is fed to the next, so the two ends of a cache must agree.
    for pair in filter(floats.issuperset, cache_pairs(flow).items()):
        if half_inputs or named.intersection(pair):
            chosen.update(pair)
        else:
            chosen.difference_update(pair)
    return frozenset(chosen)
