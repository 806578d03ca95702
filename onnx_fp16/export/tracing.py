"""A torch computation to an fp32 ONNX graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from onnxscript.version_converter import convert_version

from onnx_fp16.errors import InputError
from onnx_fp16.export import borrowing
from onnx_fp16.export.absent_weights import reading_weights, sources
from onnx_fp16.export.axes import Axes, name_axes
from onnx_fp16.export.padding_masks import plain_padding_masks
from onnx_fp16.export.repeats import marking_repeats
from onnx_fp16.export.tidy import tidy
from onnx_fp16.libraries import explained, quietly
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples.graph_file import describe

# The oldest that torch's exporter writes without converting. Newer ones lose CUDA kernels.
OPSET = 18
# transformers.js refuses newer files.
IR_VERSION = 10

Tensors = dict[str, torch.Tensor]


class Computation(torch.nn.Module):
    """A function of named tensors to named tensors, and the module that owns its weights."""

    def __init__(self, model: torch.nn.Module, function: Callable[[Tensors], Tensors]) -> None:
        super().__init__()
        self.model = model
        self._function = function
        self.eval()

    def forward(self, feed: Tensors) -> tuple[torch.Tensor, ...]:
        return tuple(self._function(feed).values())

    def run(self, feed: Mapping[str, np.ndarray]) -> Feed:
        """The outputs according to torch."""
        with torch.no_grad(), quietly(), reading_weights(self):
            return {name: value.detach().numpy() for name, value in self._function(_tensors(feed)).items()}


@dataclass(frozen=True)
class Exported:
    """An fp32 graph, and what torch gives for the same feed."""

    model: ir.Model
    reference: Callable[[Feed], Feed]
    other_feeds: Sequence[Feed] = ()
    """Of sizes that the samples may not have, and that the graph claims to take."""
    fallback: Callable[[], Exported] | None = None
    """Makes a graph with fewer dynamic axes, if this one is wrong on `other_feeds`."""

    def save(self, path: Path, opset: int | None) -> None:
        """A higher `opset` than the export's own is left to the conversion, which raises any file."""
        if opset and opset < OPSET:
            _lower(self.model, opset)
        self.model.ir_version = IR_VERSION
        borrowing.save(self.model, path)


def trace(computation: Computation, example: Feed, axes: Axes, outputs: Feed | None = None) -> Exported:
    """Export `computation`. The `axes` stay dynamic where the model allows it.

    No such axis of `example` may have size 0 or 1, which torch takes for a constant. `outputs` are torch's for
    it, if they are known.
    """
    name = type(computation.model).__name__
    with explained(f"{name} does not run on inputs {describe(example)}"):
        outputs = outputs or computation.run(example)
    dynamic = {key: dict.fromkeys(axes.get(key, ()), torch.export.Dim.AUTO) for key in example}
    with (
        explained(f"torch could not export {name}"),
        quietly(),
        torch.no_grad(),
        plain_padding_masks(),
        marking_repeats(computation),
    ):
        program = torch.onnx.export(
            computation,
            kwargs={"feed": _tensors(example)},
            input_names=list(example),
            dynamic_shapes={"feed": dynamic},
            opset_version=OPSET,
            dynamo=True,
            optimize=False,  # Its rules take `x + 1e-8` for `x`.
            verbose=False,
        )
        assert program is not None
        borrowing.mark_borrowed(program.model.graph, sources(computation))
        tidy(program.model, list(outputs))
        borrowing.hide_borrowed(program.model.graph)
    name_axes(program.model.graph, axes)
    return Exported(program.model, computation.run)


def two_rows(feed: Feed) -> Feed:
    """An example to trace with: the first two rows of `feed`, or its only row twice."""
    return {name: feed[name].take([0, 1], axis=0, mode="wrap") for name in feed}


def _lower(model: ir.Model, opset: int) -> None:
    with explained(f"The export could not be lowered to opset {opset}"), quietly():
        convert_version(model, opset, fallback=True)
    if model.opset_imports[""] != opset:
        raise InputError(f"This model has operators that onnx cannot lower to opset {opset}. Use {OPSET} or later.")


def _tensors(feed: Mapping[str, np.ndarray]) -> Tensors:
    # Copies, since a module may write to its input.
    return {name: torch.from_numpy(np.array(value, order="C")) for name, value in feed.items()}
