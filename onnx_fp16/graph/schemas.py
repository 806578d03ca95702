"""Operator signatures, from ONNX's schemas and from onnxruntime's for its own operators."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import onnx
from onnx import ModelProto, NodeProto

from onnx_fp16.graph import walk


@dataclass(frozen=True)
class Formal:
    """An input or output of an operator."""

    name: str
    variable: str | None
    """Formals with the same type variable have the same type. None if this one is on its own."""
    types: frozenset[str]


@dataclass(frozen=True, eq=False)
class Signature:
    version: int
    inputs: tuple[Formal, ...]
    outputs: tuple[Formal, ...]
    attributes: Mapping[str, tuple[int, bool]]
    """The type of each attribute, and whether it is required."""
    onnx_schema: onnx.defs.OpSchema | None

    def input(self, index: int) -> Formal:
        return _at(self.inputs, index)

    def output(self, index: int) -> Formal:
        return _at(self.outputs, index)


class Signatures:
    """Looks up the nodes of one model."""

    def __init__(self, model: ModelProto) -> None:
        self._versions = {entry.domain: entry.version for entry in model.opset_import}
        self._versions[""] = walk.opset(model)

    def __call__(self, node: NodeProto) -> Signature | None:
        """None for an unknown operator."""
        domain = "" if node.domain == "ai.onnx" else node.domain
        return _signature(domain, node.op_type, self._versions.get(domain, 1))


_UNKNOWN = Formal("", None, frozenset())


def _at(formals: tuple[Formal, ...], index: int) -> Formal:
    if index < len(formals):
        return formals[index]
    return formals[-1] if formals else _UNKNOWN  # The last may be variadic.


@cache
def _signature(domain: str, op_type: str, version: int) -> Signature | None:
    if onnx.defs.has(op_type, version, domain):
        schema = onnx.defs.get_schema(op_type, version, domain)
        inputs, outputs = (
            tuple(Formal(f.name, f.type_str if f.is_homogeneous else None, frozenset(f.types)) for f in formals)
            for formals in (schema.inputs, schema.outputs)
        )
        return Signature(schema.since_version, inputs, outputs, _attributes(schema), schema)
    revisions = [s for s in _runtime_schemas().get((domain, op_type), []) if s.since_version <= version]
    if not revisions:
        return None
    latest = max(revisions, key=lambda revision: revision.since_version)
    inputs, outputs = (
        tuple(Formal(f.name, f.typeStr if f.isHomogeneous else None, frozenset(f.types)) for f in formals)
        for formals in (latest.inputs, latest.outputs)
    )
    return Signature(latest.since_version, inputs, outputs, _attributes(latest), None)


def _attributes(schema: Any) -> dict[str, tuple[int, bool]]:
    return {name: (int(attribute.type), attribute.required) for name, attribute in schema.attributes.items()}


@cache
def _runtime_schemas() -> dict[tuple[str, str], list[Any]]:
    from onnxruntime.capi import _pybind_state

    schemas: dict[tuple[str, str], list[Any]] = {}
    for schema in _pybind_state.get_all_operator_schema():
        schemas.setdefault((schema.domain, schema.name), []).append(schema)
    return schemas
