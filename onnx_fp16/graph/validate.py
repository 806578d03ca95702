"""Refuses a malformed graph with a message, before any pass stumbles over it."""

from __future__ import annotations

from collections.abc import Iterable

import onnx
from google.protobuf.message import Message
from onnx import GraphProto, ModelProto, NodeProto

from onnx_fp16.errors import InputError
from onnx_fp16.graph import types, walk
from onnx_fp16.graph.schemas import Signature, Signatures
from onnx_fp16.storage.reader import MAX_NESTING, TOO_DEEP

MIN_OPSET = 7


def check_envelope(model: ModelProto) -> None:
    """What must hold before functions are inlined and names are compared."""
    _check_text(model)
    if not 3 <= model.ir_version <= onnx.IR_VERSION:
        raise InputError(f"its IR version is {model.ir_version}; the installed onnx reads 3 to {onnx.IR_VERSION}.")
    for entry in model.opset_import:
        if not 0 < entry.version < 2**31:
            raise InputError(f"it imports version {entry.version} of the domain {entry.domain!r}.")
    newest = onnx.defs.onnx_opset_version()
    if walk.opset(model) > newest:
        raise InputError(f"its opset is {walk.opset(model)}; the installed onnx knows up to {newest}.")
    for value in model.graph.input:
        if not types.spell(value.type):
            raise InputError(f"its input {value.name!r} has no valid type.")


def check_nodes(model: ModelProto) -> None:
    signatures, opset = Signatures(model), walk.opset(model)

    def check(graph: GraphProto, depth: int) -> None:
        if depth > MAX_NESTING:
            raise InputError(TOO_DEEP)
        for node in graph.node:
            if walk.op(node) == node.op_type and not opset:
                raise InputError(f"node {walk.label(node)!r} is of ONNX's own domain, whose opset it does not name.")
            signature = signatures(node)
            if signature and signature.onnx_schema:
                problem = _schema_problem(node, signature) or _body_problem(node, opset)
                if problem:
                    raise InputError(f"node {walk.label(node)!r} ({node.op_type}) {problem}.")
            for inner in walk.subgraphs(node):
                check(inner, depth + 1)

    check(model.graph, 0)


def check_types(model: ModelProto, found: dict[str, str]) -> None:
    if 0 < walk.opset(model) < MIN_OPSET and types.FLOAT in found.values():
        raise InputError(
            f"its opset is {walk.opset(model)}, and onnxruntime needs {MIN_OPSET} or later. "
            "Raise it with onnx.version_converter."
        )
    signatures = Signatures(model)
    for node in walk.nodes(model.graph):
        signature = signatures(node)
        bound: dict[str | None, str] = {}
        for index, name in enumerate(node.input if signature else ()):
            assert signature
            formal, given = signature.input(index), found.get(name, "")
            if not given.startswith("tensor"):
                continue
            agreed = bound.setdefault(formal.variable, given) if formal.variable else given
            if given not in formal.types or given != agreed:
                wanted = agreed if given != agreed else "another type"
                raise InputError(
                    f"node {walk.label(node)!r} ({node.op_type}) gets {name!r} as {given}, and needs {wanted}."
                )
    for value in model.graph.output:
        declared, actual = types.spell(value.type), found.get(value.name)
        if declared and actual and declared != actual and declared.startswith("tensor"):
            raise InputError(f"its output {value.name!r} is declared as {declared} but computed as {actual}.")


def _schema_problem(node: NodeProto, signature: Signature) -> str | None:
    schema = signature.onnx_schema
    assert schema
    if not schema.min_input <= len(node.input) <= schema.max_input:
        return f"cannot take {len(node.input)} inputs"
    if not schema.min_output <= len(node.output) <= schema.max_output:
        return f"cannot have {len(node.output)} outputs"
    if not all(node.input) or not all(node.output):
        for formal, name in (
            *zip(schema.inputs, node.input, strict=False),
            *zip(schema.outputs, node.output, strict=False),
        ):
            if not name and formal.option == onnx.defs.OpSchema.FormalParameterOption.Single:
                return f"lacks its {formal.name}"
    if node.op_type == "Constant" and len(node.attribute) != 1:
        return "must have exactly one value"
    given = {attribute.name: attribute.type for attribute in node.attribute}
    for name, (kind, required) in signature.attributes.items():
        if name not in given and required:
            return f"lacks the attribute {name!r}"
        if given.get(name, kind) != kind:
            return f"has an attribute {name!r} of the wrong type"
    unknown = [name for name in given if name not in signature.attributes and not name.startswith("__")]
    return f"has the unknown attribute {unknown[0]!r}" if unknown and node.op_type != "LayerNormalization" else None


def _body_problem(node: NodeProto, opset: int) -> str | None:
    inputs, outputs = len(node.input), len(node.output)
    expected = {
        "If": (0, outputs),
        "Loop": (max(inputs, 2), outputs + 1),
        "Scan": (inputs - (opset < 9), outputs),
    }.get(node.op_type)
    if expected is None:
        return None
    if not walk.subgraphs(node):
        return "has no subgraph"
    for graph in walk.subgraphs(node):
        if (len(graph.input), len(graph.output)) != expected:
            return "needs a subgraph with {} inputs and {} outputs".format(*expected)
    scanned = walk.attribute(node, "num_scan_inputs", 2)
    if node.op_type != "If" and not 0 <= expected[0] - scanned <= outputs:
        return "has fewer outputs than values that it carries"
    return None


def _check_text(model: ModelProto) -> None:
    """Protobuf hands over bytes where a name is not UTF-8."""

    def check(texts: Iterable[object]) -> None:
        for text in texts:
            if not isinstance(text, str):
                raise InputError(f"the name {text!r} in it is not UTF-8 text; the file is damaged.")

    def check_message(message: Message) -> None:
        for field, value in message.ListFields():
            many = not isinstance(value, str | bytes | Message)
            if field.type == field.TYPE_STRING and field.name != "doc_string":
                check(value if many else [value])
            elif field.type == field.TYPE_MESSAGE and field.name != "metadata_props":
                for inner in value if many else [value]:
                    check_message(inner)

    check_message(model)
