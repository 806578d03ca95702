"""Matches the user's block and allow lists against the source graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from onnx import FunctionProto, ModelProto, NodeProto

from onnx_fp16.config import OptimizationConfig, matches
from onnx_fp16.errors import suggestion, warn
from onnx_fp16.graph import edit, walk

# A mark rides on its node through inlining and renaming, and is gone before anything is written.
_BLOCKED, _ALLOWED = "onnx_fp16.blocked", "onnx_fp16.allowed"


@dataclass(frozen=True)
class Selection:
    """Nodes by their first output."""

    blocked: Mapping[str, str] = field(default_factory=dict)
    """With the entry of the list that blocked each."""
    allowed: frozenset[str] = frozenset()

    @property
    def protected(self) -> frozenset[str]:
        """Nodes that passes leave alone."""
        return self.allowed | self.blocked.keys()

    def following(self, before: ModelProto, after: ModelProto) -> Selection:
        """Where one node has become several, of which the last has its output, all of them are selected."""
        old = {name for graph in walk.graphs(before.graph) for name in walk.defined_names(graph)}
        blocked, allowed = dict(self.blocked), set(self.allowed)
        for node in reversed(list(walk.nodes(after.graph))):
            new_inputs = [name for name in node.input if name and name not in old]
            if walk.key(node) in blocked:
                blocked |= dict.fromkeys(new_inputs, blocked[walk.key(node)])
            elif walk.key(node) in allowed:
                allowed.update(new_inputs)
        return Selection(blocked, frozenset(allowed))


def mark(model: ModelProto, config: OptimizationConfig) -> None:
    """Mark the listed nodes, with all that is inside them or that they call."""
    for kind, ops, globs in (
        ("block", config.op_block_list, config.node_block_list),
        ("allow", config.op_allow_list, config.node_allow_list),
    ):
        marker = _Marker(model, _BLOCKED if kind == "block" else _ALLOWED)
        nodes = walk.all_nodes(model) if ops or globs else []
        for op in ops:
            found = [node for node in nodes if op.lower() in (node.op_type.lower(), walk.op(node).lower())]
            marker.mark(found, f"op_{kind}_list has {op!r}")
            if not found:
                warn(f"op_{kind}_list: the model has no {op!r}.{suggestion(op, (n.op_type for n in nodes))}")
        by_label: dict[str, list[NodeProto]] = {}
        for node in nodes:
            by_label.setdefault(walk.label(node), []).append(node)
        for glob in globs:
            labels = [label for label in by_label if matches(label, [glob])] if set(glob) & set("*?[") else [glob]
            found = [node for label in labels for node in by_label.get(label, ())]
            marker.mark(found, f"node_{kind}_list has {glob!r}")
            if not found:
                warn(f"node_{kind}_list: no node matches {glob!r}.{suggestion(glob, by_label)}")


def collect(model: ModelProto) -> Selection:
    """Take the marks off the nodes."""
    blocked, allowed = {}, set()
    for node in walk.nodes(model.graph):
        if node.metadata_props:
            marks = {entry.key: entry.value for entry in node.metadata_props}
            if _BLOCKED in marks:
                blocked[walk.key(node)] = marks[_BLOCKED]
            elif _ALLOWED in marks:
                allowed.add(walk.key(node))
            edit.retain(node.metadata_props, lambda entry: entry.key not in (_BLOCKED, _ALLOWED))
    return Selection(blocked, frozenset(allowed))


class _Marker:
    def __init__(self, model: ModelProto, key: str) -> None:
        self.model, self.key = model, key
        self.functions = {(f.domain, f.name, f.overload): f for f in model.functions}

    def mark(self, nodes: Iterable[NodeProto], reason: str) -> None:
        for node in walk.with_inner_nodes(nodes):
            node.metadata_props.add(key=self.key, value=reason)
            function = self.functions.get((node.domain, node.op_type, node.overload))
            if function:
                node.overload = self._marked_copy(function, reason).overload

    def _marked_copy(self, function: FunctionProto, reason: str) -> FunctionProto:
        """Other calls of the function are not meant, so this call gets its own."""
        copy = self.model.functions.add()
        copy.CopyFrom(function)
        copy.overload = f"{self.key}.{len(self.model.functions)}"
        self.functions[copy.domain, copy.name, copy.overload] = copy
        self.mark(copy.node, reason)
        return copy
