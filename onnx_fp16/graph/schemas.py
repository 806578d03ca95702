"""Operator signatures, from ONNX's schemas and from onnxruntime's for its own operators."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import onnx
from onnx import ModelProto, NodeProto

from onnx_fp16 import environment
from onnx_fp16.errors import InputError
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
        declared: dict[str, Any] = dict(schema.attributes)
        attributes = {name: (int(each.type), each.required) for name, each in declared.items()}
        return Signature(schema.since_version, inputs, outputs, attributes, schema)
    revisions = [each for each in _runtime_signatures().get((domain, op_type), []) if each.version <= version]
    return max(revisions, key=lambda revision: revision.version, default=None)


@cache
def _runtime_signatures() -> dict[tuple[str, str], list[Signature]]:
    command = [sys.executable, "-P", str(Path(__file__).with_name("dump_runtime_schemas.py"))]
    ended = subprocess.run(command, capture_output=True, text=True, env=environment.for_a_child(), check=False)
    if ended.returncode:
        cause = ended.stderr.strip().rpartition("\n")[2]
        raise InputError(f"The model has operators that ONNX does not define, and onnxruntime does not start: {cause}")
    found: dict[tuple[str, str], list[Signature]] = {}
    for schema in json.loads(ended.stdout.splitlines()[-1]):
        inputs, outputs = (
            tuple(Formal(name, variable, frozenset(types)) for name, variable, types in schema[side])
            for side in ("inputs", "outputs")
        )
        signature = Signature(schema["version"], inputs, outputs, schema["attributes"], None)
        found.setdefault((schema["domain"], schema["name"]), []).append(signature)
    return found
