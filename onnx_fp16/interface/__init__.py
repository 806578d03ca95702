"""What each input and output of a model is: its role, its row axis, its mask and its state.

`Interface` holds what the graph alone shows. `padding.py` and `states.py` add what only running the fp32 model can
show, and `decoding.py` steps a decoder.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper

from onnx_fp16.graph.flow import Flow
from onnx_fp16.graph.io import PAST, PRESENT, cache_pairs, feedable_inputs, has_word, required_inputs
from onnx_fp16.graph.operators import MOVES
from onnx_fp16.graph.shapes import declared_shape
from onnx_fp16.interface.conform import conform
from onnx_fp16.interface.roles import Input, Role, describe_input
from onnx_fp16.runtime.feeds import Feed

_PROBABILITY_OPS = ("Softmax", "Sigmoid", "ZipMap")
_PROBABILITY_WORDS = ("prob", "probs", "proba", "probability", "probabilities")
_TARGET_WORDS = ("label", "labels", "target", "targets", "teacher", "logit", "logits", "class", "classes")
_TIME_WORDS = ("seq", "seqlen", "sequence", "time", "timesteps")


class Interface:
    """Holds no weights, so it can outlive the run that loaded the model."""

    def __init__(self, flow: Flow, roles: Mapping[str, str] | None = None) -> None:
        """`roles` are the user's, by glob."""
        graph, roles, pairs = flow.model.graph, roles or {}, cache_pairs(flow)
        required = required_inputs(flow.model)
        self.inputs = [describe_input(flow, v, pairs, roles) for v in required if "map(" not in flow.types[v.name]]
        self.tensors = {spec.name: spec for spec in self.inputs if not spec.is_sequence}
        """The inputs that are single arrays, by name."""
        self.feedable = [value.name for value in feedable_inputs(flow.model)]
        self.outputs = {value.name: declared_shape(value) for value in graph.output}
        self.probabilities = {name for name in self.outputs if _gives_probabilities(flow, name)}
        self.cache = {spec.name: pairs[spec.name] for spec in self.inputs if spec.role is Role.CACHE}
        """For each input of a key-value cache, the output that is fed back to it."""
        self._declarations = ModelProto(ir_version=flow.model.ir_version)
        self._declarations.graph.input.extend(graph.input)
        self._declarations.graph.initializer.extend(TensorProto(name=v.name) for v in graph.input if v not in required)

    @classmethod
    def of_arrays(cls, feed: Mapping[str, np.ndarray], outputs: Iterable[str]) -> Interface:
        """For a model that has no graph yet. The names alone then give the roles."""
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), [None] * value.ndim)
            for name, value in feed.items()
        ]
        results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
        return cls(Flow(helper.make_model(helper.make_graph([], "interface", inputs, results))))

    @property
    def past_inputs(self) -> list[Input]:
        """All inputs of a cache, with those that are only read, as the encoder's part may be."""
        return [spec for spec in self.inputs if spec.name in self.cache or spec.name.startswith(PAST)]

    @property
    def reads_encoder(self) -> bool:
        return {"input_ids", "encoder_hidden_states"} <= self.tensors.keys()

    @property
    def is_decoder(self) -> bool:
        return bool(self.past_inputs) or self.reads_encoder or any(name.startswith(PRESENT) for name in self.outputs)

    def feed(self, values: Mapping[str, Any]) -> Feed:
        """The model's inputs out of `values`, in its types."""
        # If an input is missing, a stray name is kept, since it may be that input misspelt.
        complete = all(name in values for name in self.tensors)
        return conform({k: v for k, v in values.items() if k in self.feedable or not complete}, self._declarations)

    def batch_axis(self, spec: Input) -> int | None:
        """The first axis, unless names say that time comes first."""
        rows = {
            other.shape[0] for other in self.tensors.values() if other.role is Role.LENGTH and len(other.shape) == 1
        }
        names = [(axis, size) for axis, size in enumerate(spec.shape) if isinstance(size, str)]
        for axis, name in names:
            if has_word(name, "batch", "batchsize") or name in rows:
                return axis
        if names and names[0][0] == 0 and has_word(names[0][1], *_TIME_WORDS):
            return 1 if len(spec.shape) > 1 else None
        return 0 if spec.shape else None

    def batched(self, shapes: Mapping[str, tuple[int, ...]]) -> tuple[list[str], int]:
        """For a feed of these shapes: the inputs whose first axis is free and counts its rows, and their number."""
        free = [spec for spec in self.inputs if spec.is_dynamic(0) and shapes.get(spec.name)]
        rows = max(min((shapes[spec.name][0] for spec in free if len(spec.shape) > 1), default=1), 1)
        return [spec.name for spec in free if shapes[spec.name][0] == rows], rows

    @property
    def main(self) -> Input | None:
        """The input whose rows are the data's."""
        specs = [spec for spec in self.tensors.values() if spec.shape and spec.role is not Role.CACHE]
        return max(specs, key=lambda spec: (spec.role is Role.IDS, len(spec.shape)), default=None)

    @property
    def fixed_rows(self) -> int | None:
        """The one batch size that the model takes, if it takes only one."""
        axis = self.batch_axis(self.main) if self.main else None
        size = self.main.shape[axis] if self.main and axis is not None else None
        return size if isinstance(size, int) else None


def names_target(name: object) -> bool:
    """Whether an input or an axis is called after labels or classes."""
    return isinstance(name, str) and has_word(name, *_TARGET_WORDS, *_PROBABILITY_WORDS)


def _gives_probabilities(flow: Flow, output: str) -> bool:
    step = flow.producer.get(output)
    while step and (step.op in MOVES or step.op == "Cast") and step.data:
        step = flow.producer.get(step.data[0])
    named = has_word(output, *_PROBABILITY_WORDS) and not has_word(output, "log", "logit", "logits")
    op = step.node.op_type if step else None
    return op in _PROBABILITY_OPS or (named and op != "LogSoftmax")
