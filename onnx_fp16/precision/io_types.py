"""Decides which of a model's fp32 inputs and outputs become fp16."""

from __future__ import annotations

from onnx_fp16.config import OptimizationConfig, matches
from onnx_fp16.errors import suggestion, warn
from onnx_fp16.graph.interface import cache_pairs
from onnx_fp16.graph.types import FLOAT
from onnx_fp16.precision.flow import Flow


def half_io(flow: Flow, config: OptimizationConfig) -> frozenset[str]:
    names = sorted(flow.inputs | flow.outputs)
    for glob in config.half_io:
        if not any(matches(name, [glob]) for name in names):
            warn(f"half_io: no input or output matches {glob!r}.{suggestion(glob, names)}")
    half_inputs = config.fp16 and not config.keep_io_types
    half_outputs = config.output_dtype == "float16" if config.output_dtype else half_inputs
    floats = {name for name in names if flow.types.get(name) == FLOAT}
    named = {name for name in floats if matches(name, config.half_io)}
    # An input that is returned as it is has one name, and so one type.
    chosen = named | {name for name in floats if (half_inputs if name in flow.inputs else half_outputs)}
    for pair in cache_pairs(floats & flow.inputs, floats & flow.outputs).items():
        chosen = chosen.union(pair) if half_inputs or named.intersection(pair) else chosen.difference(pair)
    return frozenset(chosen)
