"""A model's inputs and outputs, as callers see them."""

from __future__ import annotations

import re
from collections.abc import Iterable

from onnx import ModelProto, ValueInfoProto

_CACHE_WORD = re.compile(r"(past|present)(_key_values?)?", re.IGNORECASE)


def feedable_inputs(model: ModelProto) -> list[ValueInfoProto]:
    """The inputs, with those whose stored default a caller may override."""
    return list(model.graph.input) if model.ir_version >= 4 else required_inputs(model)


def required_inputs(model: ModelProto) -> list[ValueInfoProto]:
    stored = {tensor.name for tensor in model.graph.initializer}
    stored |= {sparse.values.name for sparse in model.graph.sparse_initializer}
    return [value for value in model.graph.input if value.name not in stored]


def cache_pairs(inputs: Iterable[str], outputs: Iterable[str]) -> dict[str, str]:
    """For each `past` input of a key-value cache, the `present` output that is fed back to it."""
    present = {_CACHE_WORD.sub("", name): name for name in outputs if "present" in name.lower()}
    past = {name: _CACHE_WORD.sub("", name) for name in inputs if "past" in name.lower()}
    return {name: present[rest] for name, rest in past.items() if rest in present}
