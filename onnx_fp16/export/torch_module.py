"""Any torch module to an fp32 ONNX file, with the user's samples as examples."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch

from onnx_fp16.errors import InputError
from onnx_fp16.export.axes import Axes, varying_axes
from onnx_fp16.export.check import check_export
from onnx_fp16.export.tracing import Computation, Tensors, trace
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples.graph_file import GraphFile
from onnx_fp16.samples.torch_arguments import call_with, module_feeds

# Torch reads a size of 0 or 1 as a constant.
_SMALLEST_DYNAMIC = 2


def export(
    module: torch.nn.Module, samples: Any, path: Path, *, verify: bool, opset: int | None
) -> tuple[Path, list[Feed]]:
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError("A TorchScript module cannot be exported. Pass the module that it was made from.")
    module = getattr(module, "_orig_mod", module)  # What torch.compile wraps.
    feeds = module_feeds(module, samples)
    with _for_inference(module) as ready:
        computation = Computation(ready, lambda feed: _call(ready, feed))
        exported = trace(computation, *_example(computation, feeds))
        exported.save(path, opset)
        if verify:
            with closing(GraphFile(path)) as graph:
                check_export(graph, computation.run, [*feeds, *_other_sizes(computation, graph, feeds[0])])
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


def _call(module: torch.nn.Module, feed: Tensors) -> Tensors:
    outputs = dict(_named_tensors(call_with(module, feed), ""))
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


def _example(computation: Computation, feeds: list[Feed]) -> tuple[Feed, Axes]:
    """A sample to trace with, and its axes that the module takes at more than one size."""
    axes = varying_axes(feeds)
    example = max(feeds, key=lambda feed: sum(size >= _SMALLEST_DYNAMIC for size in _sizes(feed, axes).values()))
    fixed = set()
    for label, size in _sizes(example, axes).items():
        other = next(_at_other_sizes(computation, example, axes, label), None)
        if other is not None and size < _SMALLEST_DYNAMIC:
            example = other
        elif other is None and all(_sizes(feed, axes)[label] == size for feed in feeds):
            fixed.add(label)
    return example, {name: {i: a for i, a in named.items() if a not in fixed} for name, named in axes.items()}


def _other_sizes(computation: Computation, graph: GraphFile, feed: Feed) -> Iterator[Feed]:
    """`feed` with each of the graph's dynamic axes in turn at other sizes."""
    axes = {n: {i: d for i, d in enumerate(graph.shape(n)) if isinstance(d, str)} for n in graph.inputs}
    for label in _sizes(feed, axes):
        yield from _at_other_sizes(computation, feed, axes, label)


def _at_other_sizes(computation: Computation, feed: Feed, axes: Axes, label: str) -> Iterator[Feed]:
    """`feed` with one axis larger and smaller, as far as the module runs on that."""
    size = _sizes(feed, axes)[label]
    for other in sorted({size + 3, max(size // 2, 1)} - {size}, reverse=True):
        resized = _resized(feed, axes, label, other)
        if _runs(computation, resized):
            yield resized


def _sizes(feed: Feed, axes: Axes) -> dict[str, int]:
    return {label: feed[name].shape[axis] for name, named in axes.items() for axis, label in named.items()}


def _resized(feed: Feed, axes: Axes, label: str, size: int) -> Feed:
    resized = dict(feed)
    for name, named in axes.items():
        for axis in (axis for axis, other in named.items() if other == label and feed[name].shape[axis]):
            resized[name] = resized[name].take(range(size), axis=axis, mode="wrap")
    return resized


def _runs(computation: Computation, feed: Feed) -> bool:
    try:
        computation.run(feed)
    except Exception:  # A module may refuse a size with any exception.
        return False
    return True
