"""For the tests and those of the benchmarks. It runs before any of them imports onnxruntime."""

import os

from onnx_fp16.environment import NO_TELEMETRY

os.environ.update(NO_TELEMETRY)
