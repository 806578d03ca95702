"""Converts a model with another tool, as its documentation says, keeping the types of inputs and outputs.

    python peers.py TOOL MODEL SAMPLE_FOLDER OUT

It runs in the peers' environment. Each tool imports only what it needs, since imports are timed too.
"""

from __future__ import annotations

import sys
from pathlib import Path

import onnx

TOLERANCE = 1e-2
"""The default of onnx-fp16."""


def onnxruntime(model: str, _: str) -> onnx.ModelProto:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    return convert_float_to_float16(onnx.load(model), keep_io_types=True)


def onnxconverter(model: str, _: str) -> onnx.ModelProto:
    from onnxconverter_common.float16 import convert_float_to_float16

    return convert_float_to_float16(onnx.load(model), keep_io_types=True)


def onnxconverter_auto(model: str, samples: str) -> onnx.ModelProto:
    import numpy as np
    from onnxconverter_common.auto_mixed_precision import auto_convert_mixed_precision

    def is_close(expected: list[np.ndarray], found: list[np.ndarray]) -> bool:
        pairs = zip(expected, found, strict=True)
        return all(np.linalg.norm(a - b) <= TOLERANCE * np.linalg.norm(a) for a, b in pairs)

    feed = dict(np.load(max(Path(samples).iterdir(), key=lambda file: file.stat().st_size)))  # It takes only one.
    return auto_convert_mixed_precision(onnx.load(model), feed, validate_fn=is_close, keep_io_types=True)


def autocast(model: str, samples: str) -> onnx.ModelProto:
    from modelopt.onnx.autocast import convert_to_mixed_precision

    return convert_to_mixed_precision(model, keep_io_types=True, calibration_data=samples)


if __name__ == "__main__":
    tool, source, sample_folder, target = sys.argv[1:]
    converters = {each.__name__: each for each in (onnxruntime, onnxconverter, onnxconverter_auto, autocast)}
    onnx.save(converters[tool](source, sample_folder), target)
