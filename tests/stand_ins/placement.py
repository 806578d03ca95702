"""What the CUDA provider makes of a model as it loads and runs it. For a process that finds NVIDIA's libraries."""

import ctypes
import os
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


def calls_of_one_run(model, feed):
    """Kernel launches, cuBLAS and cuDNN computations, and copies. The first run also prepares, so the second counts."""
    session = _session(model)
    halves = {value.name for value in session.get_inputs() if value.type == "tensor(float16)"}
    feed = {name: value.astype("float16") if name in halves else value for name, value in feed.items()}
    session.run(None, feed)
    before = _calls_so_far()
    session.run(None, feed)
    return _calls_so_far() - before


def cost_of_new_lengths(model, feeds, capability, options):
    """The most calls, and the most parts of cuDNN plans, that one of the feeds takes after the first has run."""
    os.environ["STAND_IN_SM"] = str(capability)
    session, costs = _session(model, options), []
    halves = {value.name for value in session.get_inputs() if value.type == "tensor(float16)"}
    descriptors = ctypes.CDLL("libcudnn.so.9").stand_in_descriptors
    for feed in feeds:
        calls, built = _calls_so_far(), descriptors()
        session.run(None, {name: value.astype("float16") if name in halves else value for name, value in feed.items()})
        costs.append((_calls_so_far() - calls, descriptors() - built))
    return tuple(map(max, zip(*costs[1:], strict=True)))


def refused_feeds(model, feeds, capability):
    """The keys of the feeds on which a GPU of this compute capability raises, each with the message."""
    os.environ["STAND_IN_SM"] = str(capability)
    session, refused = _session(model), {}
    for key, feed in feeds.items():
        try:
            session.run(None, feed)
        except Exception as error:
            refused[key] = str(error)[-120:]
    return refused


def _session(model, options=None):
    onnxruntime.set_default_logger_severity(4)
    session = onnxruntime.InferenceSession(model, providers=[(CUDA, options or {})], enable_fallback=0)
    assert session.get_providers()[0] == CUDA
    return session


def _calls_so_far():
    libraries = ("libcudart.so.13", "libcublas.so.13", "libcublasLt.so.13", "libcudnn.so.9")
    return sum(ctypes.CDLL(name).stand_in_calls() for name in libraries)
