"""Inlines model-local functions, so that each call can have a precision of its own."""

from __future__ import annotations

import graphlib

from onnx import ModelProto

from onnx_fp16.errors import InputError
from onnx_fp16.graph import edit, walk

MAX_INLINED_NODES = 5_000_000


def check_calls(model: ModelProto) -> None:
    """Refuse functions that call themselves, or that multiply beyond reason."""
    calls = {
        (function.domain, function.name, function.overload): [
            (node.domain, node.op_type, node.overload) for node in walk.with_inner_nodes(function.node)
        ]
        for function in model.functions
    }
    sizes: dict[tuple[str, str, str], int] = {}
    try:
        for name in graphlib.TopologicalSorter(calls).static_order():
            sizes[name] = 1 + sum(sizes[callee] for callee in calls.get(name, []))
    except graphlib.CycleError as error:
        raise InputError(f"its function {error.args[1][0][1]!r} calls itself, in a cycle.") from None
    if max(sizes.values(), default=0) > MAX_INLINED_NODES:
        raise InputError(f"a function in it expands to more than {MAX_INLINED_NODES:,} nodes, the limit.")


def inline(model: ModelProto) -> ModelProto:
    if not model.functions:
        return model
    import onnx.inliner

    # ONNX requires that a function's operators are the same in its opset as in the model's.
    for function in model.functions:
        for entry in function.opset_import:
            if not walk.opset(model, entry.domain):
                model.opset_import.append(entry)
            entry.version = walk.opset(model, entry.domain)
    _pass_defaults(model)
    try:
        inlined = onnx.inliner.inline_local_functions(model)
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(f"its functions cannot be inlined: {error}") from None
    local = {function.domain for function in model.functions} - {"", "ai.onnx"}
    used = {node.domain for node in walk.nodes(inlined.graph)}
    edit.retain(inlined.opset_import, lambda entry: entry.domain in used or entry.domain not in local)
    return inlined


def _pass_defaults(model: ModelProto) -> None:
    """ONNX's inliner drops an attribute that a call leaves at its default."""
    defaults = {(f.domain, f.name, f.overload): list(f.attribute_proto) for f in model.functions}
    for node in walk.all_nodes(model):
        given = {attribute.name for attribute in node.attribute}
        missing = defaults.get((node.domain, node.op_type, node.overload), [])
        node.attribute.extend(attribute for attribute in missing if attribute.name not in given)
