"""What the CUDA provider makes of a model as it loads it. For a process that finds NVIDIA's libraries."""

import tempfile
from collections import Counter
from pathlib import Path

import onnx
import onnxruntime

from onnx_fp16.graph import walk

CUDA = "CUDAExecutionProvider"


def operators_on_cuda(serialised):
    """Counts the operators left after default optimisation, with both kinds of copy as `Memcpy`."""
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.optimized_model_filepath = str(Path(folder, "loaded.onnx"))
        try:
            session = onnxruntime.InferenceSession(serialised, options, [CUDA], enable_fallback=0)
        except Exception as error:  # onnxruntime's own cannot be sent to another process.
            raise RuntimeError(str(error)) from None
        assert session.get_providers()[0] == CUDA
        loaded = onnx.load(options.optimized_model_filepath)
    return Counter("Memcpy" if node.op_type.startswith("Memcpy") else node.op_type for node in walk.nodes(loaded.graph))
