"""A model's inputs and outputs as callers see them, and which of them are a key-value cache."""

from __future__ import annotations

import re
from collections.abc import Iterable

from onnx import ModelProto, TensorProto, ValueInfoProto

from onnx_fp16.graph import walk
from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.graph.operators import MOVES, SIZES
from onnx_fp16.graph.shapes import declared_shape

# optimum's names, which every exporter of decoders has taken over.
PAST, PRESENT = "past_key_values", "present"
SWITCH = "use_cache_branch"
"""The input that chooses a branch of a merged decoder."""

_FEWEST_LISTED, _LISTED_SHARE = 10, 0.9
_CACHE_WORD = re.compile(r"(past|present)(_key_values?)?", re.IGNORECASE)
_CACHES_OF_ATTENTION = {
    "Attention": {4: 1, 5: 2},
    "com.microsoft.Attention": {4: 1},
    "com.microsoft.MultiHeadAttention": {6: 1, 7: 2},
    "com.microsoft.GroupQueryAttention": {3: 1, 4: 2},
}
"""For each input of these operators that is a cache, the output that returns it."""


def words(name: str) -> list[str]:
    """In lower case. `attentionMask_0` has the words attention, mask and 0."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)]


def has_word(name: str, *wanted: str) -> bool:
    return not set(wanted).isdisjoint(words(name))


def feedable_inputs(model: ModelProto) -> list[ValueInfoProto]:
    """The inputs, with those whose stored default a caller may override."""
    return list(model.graph.input) if model.ir_version >= 4 else required_inputs(model)


def required_inputs(model: ModelProto) -> list[ValueInfoProto]:
    stored = {tensor.name for tensor in model.graph.initializer}
    stored |= {sparse.values.name for sparse in model.graph.sparse_initializer}
    return [value for value in model.graph.input if value.name not in stored]


def listed_weights(model: ModelProto) -> list[str]:
    """The float initializers among the inputs, if so many are listed that an old exporter did it, and no author."""
    names = {value.name for value in feedable_inputs(model)}
    listed = [tensor for tensor in model.graph.initializer if tensor.name in names]
    if len(listed) < max(_FEWEST_LISTED, _LISTED_SHARE * len(model.graph.initializer)):
        return []
    return [tensor.name for tensor in listed if tensor.data_type == TensorProto.FLOAT]


def cache_pairs(flow: Flow) -> dict[str, str]:
    """For each input of a key-value cache, the output that is fed back to it."""
    inputs = required_inputs(flow.model)
    by_name = cache_pairs_by_name((value.name for value in inputs), flow.outputs)
    pairs = {value.name: _returned_as(flow, value) or by_name.get(value.name) for value in inputs}
    return {past: present for past, present in pairs.items() if present}


def cache_pairs_by_name(inputs: Iterable[str], outputs: Iterable[str]) -> dict[str, str]:
    """The same where the graph does not show it, as for a cache that one graph makes and another reads."""
    present = {_CACHE_WORD.sub("", name): name for name in outputs if has_word(name, "present")}
    past = {name: _CACHE_WORD.sub("", name) for name in inputs if has_word(name, "past")}
    return {name: present[rest] for name, rest in past.items() if rest in present}


def _returned_as(flow: Flow, value: ValueInfoProto) -> str | None:
    """The output that holds the input with new positions appended, if an attention reads all of those."""
    readers = [step for step in flow.readers.get(value.name, ()) if step.op not in SIZES]
    if len(readers) != 1:
        return None
    step, position = readers[0], readers[0].inputs.index(value.name)
    if step.op == "Concat" and position == 0 and _grows(value, step) and _is_attended_to(flow, step.key):
        longer = step.key
    elif 0 < (at := _CACHES_OF_ATTENTION.get(step.op, {}).get(position, 0)) < len(step.outputs):
        longer = step.outputs[at]
    else:
        return None
    copies = (copy.key for copy in flow.downstream([longer], lambda later, _: later.op == "Identity"))
    return next((name for name in (longer, *copies) if name in flow.outputs), None)


def _grows(value: ValueInfoProto, concat: Step) -> bool:
    shape, axis = declared_shape(value) or (), walk.attribute(concat.node, "axis")
    return len(shape) > 2 and -len(shape) <= axis < len(shape) and not isinstance(shape[axis], int)


def _is_attended_to(flow: Flow, value: str) -> bool:
    """Whether it is the second factor of a product with computed values, as keys and values are."""
    moves = flow.downstream([value], lambda step, read: step.op in MOVES and read in step.data)
    return any(
        reader.op == "MatMul" and reader.inputs[0] != name and reader.inputs[0] in flow.producer
        for name in (value, *(step.key for step in moves))
        for reader in flow.readers.get(name, ())
    )
