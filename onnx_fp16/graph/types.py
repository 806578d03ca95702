"""The type of every value, spelled as in operator schemas: `tensor(float)`, `seq(tensor(int64))`.

ONNX's own inference stops at the first operator of onnxruntime's, and trusts stale declarations.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, helper

from onnx_fp16.graph import walk
from onnx_fp16.graph.schemas import Signature, Signatures
from onnx_fp16.graph.stored import Stored, stored_tensors

FLOAT = "tensor(float)"
BOOL = "tensor(bool)"

TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
"""Attributes in which an operator names the element type of its output."""

INFERENCE_ERRORS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError)

Visit = Callable[[NodeProto, dict[str, str]], None]

_ELEMENTS = {name.lower(): number for name, number in TensorProto.DataType.items() if number}
_ELEMENT_NAMES = {number: name for name, number in _ELEMENTS.items()}


@cache
def tensor_type(element: int) -> str | None:
    return f"tensor({_ELEMENT_NAMES[element]})" if element in _ELEMENT_NAMES else None


def element_type(text: str) -> int:
    """The element type of a tensor, or of the tensors in a container."""
    return _ELEMENTS[text.rstrip(")").rpartition("(")[2]]


def numpy_type(text: str) -> np.dtype:
    """The numpy type of a tensor, or of the tensors in a container."""
    return helper.tensor_dtype_to_np_dtype(element_type(text))


def is_integer(text: str | None) -> bool:
    return text is not None and text.startswith(("tensor(int", "tensor(uint"))


def spell(declared: TypeProto) -> str | None:
    match declared.WhichOneof("value"):
        case "tensor_type":
            return tensor_type(declared.tensor_type.elem_type)
        case "sparse_tensor_type":
            return tensor_type(declared.sparse_tensor_type.elem_type)
        case "sequence_type":
            return (inner := spell(declared.sequence_type.elem_type)) and f"seq({inner})"
        case "optional_type":
            return (inner := spell(declared.optional_type.elem_type)) and f"optional({inner})"
        case "map_type":
            key = _ELEMENT_NAMES.get(declared.map_type.key_type)
            return key and (inner := spell(declared.map_type.value_type)) and f"map({key},{inner})"
    return None


def parse(text: str) -> TypeProto:
    kind, _, inner = text.removesuffix(")").partition("(")
    if kind == "seq":
        return helper.make_sequence_type_proto(parse(inner))
    if kind == "optional":
        return helper.make_optional_type_proto(parse(inner))
    if kind == "map":
        key, _, value = inner.partition(",")
        return helper.make_map_type_proto(_ELEMENTS[key], parse(value.strip()))
    return helper.make_tensor_type_proto(_ELEMENTS[inner or kind], None)


def widen(declared: TypeProto, element: int) -> bool:
    """Make the type fp32 if its tensors have this element type. Returns whether they do."""
    kind = declared.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return widen(getattr(declared, kind).elem_type, element)
    if kind in ("tensor_type", "sparse_tensor_type") and getattr(declared, kind).elem_type == element:
        getattr(declared, kind).elem_type = TensorProto.FLOAT
        return True
    return False


def infer_types(
    model: ModelProto, visit: Visit | None = None, stored: Mapping[str, Stored] | None = None
) -> dict[str, str]:
    """Types by value name. A value whose type nothing tells is left out.

    `visit` may change a node before its outputs are inferred. `stored` saves finding those tensors again.
    """
    inference = _Inference(model, visit)
    for name, held in (stored or stored_tensors(model)).items():
        inference.note(name, tensor_type(held.tensor.data_type))
    inference.graph(model.graph, [])
    return inference.types


class _Inference:
    def __init__(self, model: ModelProto, visit: Visit | None) -> None:
        self.model, self.visit = model, visit
        self.signatures = Signatures(model)
        self.types: dict[str, str] = {}

    def note(self, name: str, found: str | None) -> None:
        if name and found:
            self.types.setdefault(name, found)

    def graph(self, graph: GraphProto, passed: list[str | None]) -> list[str | None]:
        for value, found in zip(graph.input, passed + [None] * len(graph.input), strict=False):
            self.note(value.name, spell(value.type) or found)
        declared = {value.name: value.type for value in (*graph.value_info, *graph.output)}
        for node in graph.node:
            if self.visit:
                self.visit(node, self.types)
            outputs = self.outputs(node) + [None] * len(node.output)
            for name, found in zip(node.output, outputs, strict=False):
                self.note(name, found or (spell(declared[name]) if name in declared else None))
        return [self.types.get(value.name) for value in graph.output]

    def outputs(self, node: NodeProto) -> list[str | None]:
        inputs = [self.types.get(name) for name in node.input]
        if walk.subgraphs(node):
            found = self.control_flow(node, inputs)
            if found is not None:
                return found
        signature = self.signatures(node)
        if signature is None or node.op_type == "Constant":
            return []
        bound = {signature.input(index).variable: found for index, found in enumerate(inputs) if found}
        bound.pop(None, None)
        outputs: list[str | None] = []
        for index, name in enumerate(node.output):
            formal = signature.output(index)
            only = next(iter(formal.types)) if len(formal.types) == 1 else None
            outputs.append(bound.get(formal.variable) or only or (name and self.ask(node, signature, index)) or None)
        return outputs

    def control_flow(self, node: NodeProto, inputs: list[str | None]) -> list[str | None] | None:
        op = walk.op(node)
        if op == "Loop":
            inputs = ["tensor(int64)", BOOL, *inputs[2:]]
        elif op == "Scan" and walk.opset(self.model) < 9:
            inputs = inputs[1:]
        elif op == "SequenceMap":
            inputs = [found[4:-1] if found and found.startswith("seq") else found for found in inputs]
        elif op != "Scan":
            inputs = []
        results = [self.graph(graph, inputs) for graph in walk.subgraphs(node)]
        if op == "If":
            return [next(filter(None, branches), None) for branches in zip(*results, strict=False)]
        if op == "SequenceMap":
            return [found and f"seq({found})" for found in results[0]]
        return {"Loop": results[0][1:], "Scan": results[0]}.get(op)

    def ask(self, node: NodeProto, signature: Signature, index: int) -> str | None:
        """The type of an output that no input's type variable binds."""
        if node.op_type == "Cast" and isinstance(target := walk.attribute(node, "to"), int):
            return tensor_type(target)
        if signature.onnx_schema and all(name in self.types for name in node.input if name):
            inputs = {name: parse(self.types[name]) for name in node.input if name}
            try:
                found = onnx.shape_inference.infer_node_outputs(
                    signature.onnx_schema, node, inputs, None, None, list(self.model.opset_import)
                )
                if node.output[index] in found and (spelled := spell(found[node.output[index]])):
                    return spelled
            except INFERENCE_ERRORS:
                pass  # Some operators insist on shapes; the guesses below need none.
        allowed = signature.output(index).types
        named = [tensor_type(a.i) for a in node.attribute if a.name in TYPE_ATTRIBUTES]
        followed = [self.types.get(name) for name in node.input]
        return next((found for found in named + followed if found in allowed), None)
