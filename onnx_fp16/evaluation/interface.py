"""What evaluation and padding need to know of a model's inputs and outputs."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from onnx import ModelProto, TensorProto

from onnx_fp16.graph import walk
from onnx_fp16.graph.flow import Flow
from onnx_fp16.graph.interface import feedable_inputs, required_inputs
from onnx_fp16.graph.operators import MOVES
from onnx_fp16.graph.shapes import declared_shape
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples.conform import conform
from onnx_fp16.samples.synthetic.roles import Input, Role, describe_inputs

_TARGET = re.compile(r"label|target|teacher|logit|prob|class", re.IGNORECASE)
_TIME = re.compile(r"seq|time", re.IGNORECASE)
_PROBABILITY_OPS = ("Softmax", "Sigmoid", "ZipMap")


class Interface:
    """Holds no weights, so it can outlive the run that loaded the model."""

    def __init__(self, flow: Flow) -> None:
        graph = flow.model.graph
        self.inputs = {spec.name: spec for spec in describe_inputs(flow) if not spec.is_sequence}
        self.feedable = [value.name for value in feedable_inputs(flow.model)]
        self.outputs = {value.name: declared_shape(value) for value in graph.output}
        self.probabilities = {name for name in self.outputs if _gives_probabilities(flow, name)}
        self.pad_ids = {name: found for name, spec in self.inputs.items() if (found := _pad_id(flow, spec)) is not None}
        """For ids that the graph makes its own mask from, the id that it leaves out."""
        required = {value.name for value in required_inputs(flow.model)}
        self.declarations = ModelProto(ir_version=flow.model.ir_version)
        self.declarations.graph.input.extend(graph.input)
        self.declarations.graph.output.extend(graph.output)
        self.declarations.graph.initializer.extend(
            TensorProto(name=value.name) for value in graph.input if value.name not in required
        )

    def feed(self, values: Mapping[str, Any]) -> Feed:
        """The model's inputs out of `values`, in its types."""
        complete = all(name in values for name in self.inputs)  # If not, a stray name may be the missing one, misspelt.
        return conform({k: v for k, v in values.items() if k in self.feedable or not complete}, self.declarations)

    def batch_axis(self, spec: Input) -> int | None:
        """The first axis, unless names say that time comes first."""
        rows = {
            other.shape[0] for other in self.inputs.values() if other.role is Role.LENGTHS and len(other.shape) == 1
        }
        names = [(axis, size) for axis, size in enumerate(spec.shape) if isinstance(size, str)]
        for axis, name in names:
            if "batch" in name.lower() or name in rows:
                return axis
        if names and names[0][0] == 0 and _TIME.search(names[0][1]):
            return 1 if len(spec.shape) > 1 else None
        return 0 if spec.shape else None

    @property
    def main(self) -> Input | None:
        """The input whose rows are the data's."""
        specs = [spec for spec in self.inputs.values() if spec.shape and spec.role is not Role.CACHE]
        return max(specs, key=lambda spec: (spec.role is Role.IDS, len(spec.shape)), default=None)

    @property
    def fixed_rows(self) -> int | None:
        """The one batch size that the model takes, if it takes only one."""
        axis = self.batch_axis(self.main) if self.main else None
        size = self.main.shape[axis] if self.main and axis is not None else None
        return size if isinstance(size, int) else None


def names_target(name: object) -> bool:
    """Whether an input or an axis is called after labels or classes."""
    return isinstance(name, str) and bool(_TARGET.search(name))


def _gives_probabilities(flow: Flow, output: str) -> bool:
    step = flow.producer.get(output)
    while step and (step.op in MOVES or step.op == "Cast") and step.data:
        step = flow.producer.get(step.data[0])
    named = "prob" in output.lower() and "log" not in output.lower()
    op = step.node.op_type if step else None
    return op in _PROBABILITY_OPS or (named and op != "LogSoftmax")


def _pad_id(flow: Flow, spec: Input) -> int | None:
    if spec.role is not Role.IDS:
        return None
    if spec.choices:
        return spec.choices[0]
    for step in flow.readers.get(spec.name, ()):
        is_test = step.op == "Cast" and walk.attribute(step.node, "to") == TensorProto.BOOL
        if is_test or step.op == "Sign" or (step.op == "Greater" and flow.scalar(step.inputs[1]) == 0):
            return 0
    return None
