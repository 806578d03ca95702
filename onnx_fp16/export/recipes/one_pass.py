"""A model that runs once on its inputs: classifiers, taggers, encoders."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnx_fp16.export.axes import varying_axes
from onnx_fp16.export.checkpoint import Checkpoint, takes
from onnx_fp16.export.tracing import Computation, Exported, Tensors, trace, two_rows
from onnx_fp16.runtime.feeds import Feed


def one_pass(*outputs: str) -> Callable[[Checkpoint, str], dict[str, Exported]]:
    """The export of a model whose result has the fields `outputs`."""

    def export(checkpoint: Checkpoint, auto_class: str) -> dict[str, Exported]:
        model = checkpoint.load(auto_class)
        return {"model": trace_once(checkpoint, fields_of(model, outputs), checkpoint.batches(model))}

    return export


def fields_of(model: Any, outputs: tuple[str, ...]) -> Computation:
    options = {"use_cache": False} if takes(model, "use_cache") else {}

    def compute(feed: Tensors) -> Tensors:
        result = model(**feed, **options, return_dict=True)
        return {name: result[name] for name in outputs}

    return Computation(model, compute)


def trace_once(checkpoint: Checkpoint, computation: Computation, batches: list[Feed]) -> Exported:
    example = example_from(batches)
    checkpoint.try_out(computation, example)
    return trace(computation, example, varying_axes(batches))


def example_from(batches: list[Feed]) -> Feed:
    """Two rows of unlike length, since models skip a mask that hides nothing."""
    return two_rows(next(batch for batch in batches if len(next(iter(batch.values()))) > 1))
