"""Converts a model, and prints the seconds that it took, and those of them that onnxruntime spent loading models.

python -m benchmarks.own_time MODEL.onnx SAMPLES
"""

from __future__ import annotations

import gc
import sys
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

from onnx_fp16 import OptimizationConfig, optimize
from onnx_fp16.runtime.executor import Executor


def main(model: str, samples: str) -> None:
    gc.set_threshold(100_000)  # As the command does.
    loading, really_open = [], Executor.open

    def timed_open(*arguments: Any, **options: Any) -> Any:
        start = time.perf_counter()
        session = really_open(*arguments, **options)
        loading.append(time.perf_counter() - start)
        return session

    start = time.perf_counter()
    with patch.object(Executor, "open", timed_open):
        optimize(model, Path(model).with_name("out.onnx"), OptimizationConfig(provider="simulated"), samples=samples)
    print(time.perf_counter() - start, sum(loading))


if __name__ == "__main__":
    main(*sys.argv[1:])
