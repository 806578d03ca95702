"""Any torch module to an fp32 ONNX file, with the user's samples as examples."""

from __future__ import annotations

import copy
import dataclasses
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.errors import InputError
from onnx_fp16.export.check import check_export
from onnx_fp16.export.sizes import example_and_axes, other_sizes
from onnx_fp16.export.tracing import Computation, Tensors, trace
from onnx_fp16.samples.graph_file import GraphFile
from onnx_fp16.samples.lazy_feeds import LazyFeeds
from onnx_fp16.samples.torch_arguments import Call, module_feeds
from onnx_fp16.storage.scratch import Scratch


def export(
    module: torch.nn.Module, samples: Any, scratch: Scratch, config: OptimizationConfig, input_names: Sequence[str]
) -> tuple[Path, LazyFeeds]:
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError("A TorchScript module cannot be exported. Pass the module that it was made from.")
    module = getattr(module, "_orig_mod", module)  # What torch.compile wraps.
    feeds, call = module_feeds(module, samples, scratch, config, input_names)
    path = Path(tempfile.mkdtemp(dir=scratch.folder), "model.onnx")
    with _for_inference(module) as ready:
        computation = Computation(ready, lambda feed: _outputs(ready, call, feed))
        exported = trace(computation, *example_and_axes(computation, feeds))
        exported.save(path, config.opset)
        if config.verify:
            graph = GraphFile(path)
            resized = [feed.copy for feed in other_sizes(computation, graph, feeds[0])]
            check_export(graph, computation.run, LazyFeeds([*feeds.makers, *resized]))
    return path, feeds


@contextmanager
def _for_inference(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The module in eval mode, in fp32 and on the CPU. The caller's is as it was afterwards."""
    stored = (*module.parameters(), *module.buffers())
    if any(not t.is_cpu or (t.is_floating_point() and t.dtype != torch.float32) for t in stored):
        module = copy.deepcopy(module).to("cpu").float()
    modes = [(part, part.training) for part in module.modules()]
    try:
        yield module.eval()
    finally:
        for part, training in modes:
            part.training = training


def _outputs(module: torch.nn.Module, call: Call, feed: Tensors) -> Tensors:
    outputs = dict(_named_tensors(call.on(module, feed), ""))
    if not outputs:
        raise InputError(f"{type(module).__name__} returns no tensor, so there is nothing to export.")
    return {f"{name}_out" if name in feed else name: value for name, value in outputs.items()}


def _named_tensors(result: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in a result, named by their keys or fields, or else `output`, `output_0` and so on."""
    if isinstance(result, torch.Tensor):
        yield name or "output", result
    elif isinstance(result, Mapping):
        for key, value in result.items():
            yield from _named_tensors(value, f"{name}.{key}" if name else str(key))
    elif hasattr(result, "_asdict"):
        yield from _named_tensors(result._asdict(), name)
    elif dataclasses.is_dataclass(result):
        yield from _named_tensors({f.name: getattr(result, f.name) for f in dataclasses.fields(result)}, name)
    elif isinstance(result, list | tuple):
        for index, value in enumerate(result):
            yield from _named_tensors(value, f"{name or 'output'}_{index}")
