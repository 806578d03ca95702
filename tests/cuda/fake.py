"""An `Executor` whose CUDA provider is the simulation on the CPU, with the habits that set a GPU apart.

The stand-in libraries show what loads on CUDA, but compute garbage. This computes the right values, so the logic
that depends on them can be tested. As on a GPU, a bad index raises nothing, there are operators that the CPU lacks,
and memory is limited.
"""

from dataclasses import dataclass, field, replace

import numpy as np
import onnx
import pytest

from onnx_fp16.graph import edit, walk
from onnx_fp16.graph.canonical import canonicalise
from onnx_fp16.graph.flow import Flow
from onnx_fp16.runtime import failures, providers
from onnx_fp16.runtime.executor import Executor, Installation
from onnx_fp16.runtime.feeds import declared_types, retyped
from onnx_fp16.runtime.portable import Portable
from onnx_fp16.simulation import tf32
from onnx_fp16.simulation.adapters import spell_out
from onnx_fp16.simulation.rounding import simulate
from onnx_fp16.storage import tensors
from onnx_fp16.storage.contents import all_tensors
from onnx_fp16.storage.reader import load
from onnx_fp16.storage.scratch import scratch_space
from onnx_fp16.targets import CUDA


@dataclass
class FakeGpu:
    memory: float = np.inf
    """Bytes for one model's weights."""
    refuses: str = ""
    """An operator that loads, and raises when it runs."""
    spoils: float = 1.0
    """What the outputs of a half-precision model are multiplied by, as by a fault that the simulation lacks."""
    feeds: list = field(default_factory=list)
    """All that it was given."""


@pytest.fixture
def fake_cuda(monkeypatch):
    gpu, really_open = FakeGpu(), Executor.open

    def open_session(executor, portable, **options):
        if executor.provider != "cuda":
            return really_open(executor, portable, **options)
        model = _read(portable)
        if sum(tensors.byte_size(tensor) for tensor, _ in all_tensors(model)) > gpu.memory:
            raise failures.failure("Failed to allocate memory for requested buffer of size 4096", "cuda")
        on_cpu = replace(executor, provider="cpu", as_deployed=False)
        session = really_open(on_cpu, Portable(_as_cuda_computes(model, executor.tf32).SerializeToString()))
        return _Session(gpu, model, session)

    monkeypatch.setattr(Executor, "open", open_session)
    monkeypatch.setattr(providers, "installation", lambda: Installation("1.32.0", ["CUDAExecutionProvider"], "13.0"))
    return gpu


class _Session:
    cpu_nodes = ()

    def __init__(self, gpu, model, session):
        self._gpu, self._model, self._session = gpu, model, session
        self.close = session.close

    @property
    def is_alive(self):
        return self._session.is_alive

    def run(self, feed, names=None, time_limit=None):
        self._gpu.feeds.append(feed)
        if any(node.op_type == self._gpu.refuses for node in walk.nodes(self._model.graph)):
            raise failures.failure(f"{self._gpu.refuses}: this case is not supported", "cuda")
        outputs = self._session.run(retyped(feed, declared_types(self._model)), names, time_limit)
        if any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in self._model.graph.initializer):
            return {name: value * self._gpu.spoils for name, value in outputs.items()}
        return outputs

    def time_runs(self, feed, bind, warm_up, timed):
        self.run(feed)
        return [1e-3] * timed.runs

    def time_once(self, feed, bind):
        self.run(feed)
        return 1e-3

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def _read(portable):
    if isinstance(portable.source, str):
        return onnx.load(portable.source)
    model = onnx.load_from_string(portable.source)
    onnx.load_external_data_for_model(model, portable.folder or "")
    return model


def _as_cuda_computes(model, uses_tf32):
    with scratch_space() as scratch:
        model = canonicalise(load(model, scratch)).model
        products = frozenset(step.key for step in tf32.fp32_products(Flow(model)))
        model = simulate(model, CUDA)
        for tensor, _ in all_tensors(model):
            tensors.inline(tensor)
    spell_out(model, CUDA)
    if uses_tf32:
        tf32.round_factors(model, products)
    _ignore_bad_indices(model)
    return model


def _ignore_bad_indices(model):
    rows, build = (
        {tensor.name: tensor.dims[0] for tensor in model.graph.initializer if tensor.dims},
        edit.Builder(model),
    )
    for node in model.graph.node:
        if node.op_type == "Gather" and node.input[0] in rows and not walk.attribute(node, "axis"):
            node.input[1] = build("Mod", node.input[1], build.constant(rows[node.input[0]], np.int64))
        build.add(node)
    edit.set_nodes(model.graph, build.take())
