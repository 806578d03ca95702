"""Passes from fp32 to fp32. Each takes a `Context`, edits its model, and returns how many changes it made."""

from __future__ import annotations

from dataclasses import dataclass

from onnx import ModelProto, NodeProto

from onnx_fp16.graph import walk
from onnx_fp16.graph.stored import Stored, stored_tensors
from onnx_fp16.storage.scratch import Scratch


@dataclass(frozen=True)
class Context:
    model: ModelProto
    """In canonical form, which every pass preserves."""
    protected: frozenset[str]
    """First outputs of the nodes that the user listed, which are never folded, merged or fused."""
    scratch: Scratch

    def fixed_tensors(self) -> dict[str, Stored]:
        """The stored tensors that a pass may compute with."""
        return {name: s for name, s in stored_tensors(self.model).items() if s.is_fixed and name not in self.protected}

    def may_change(self, node: NodeProto) -> bool:
        return walk.key(node) not in self.protected
