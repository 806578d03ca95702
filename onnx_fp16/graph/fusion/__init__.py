"""Fusions: several nodes become one operator. To add one, write its pattern and list it in a target's `fusions`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import onnx

from onnx_fp16.graph import edit, walk
from onnx_fp16.graph.fusion import attention
from onnx_fp16.graph.fusion.size_reads import simplify_sizes
from onnx_fp16.graph.fusion.view import Pattern, View
from onnx_fp16.graph.passes import Context
from onnx_fp16.graph.passes.dead import prune
from onnx_fp16.graph.passes.duplicates import merge_duplicates

__all__ = ["Fused", "Fusion", "fuse"]


@dataclass(frozen=True)
class Fusion:
    kind: str
    level: int
    roots: tuple[str, ...]
    """The operators that a match can start from."""
    pattern: Pattern
    revision: int | None = None
    """For a standard operator, which `kind` then names: the revision that CUDA has a kernel for."""
    narrows: str = ""
    """How the fused operator goes wrong in half precision on values that the separate nodes get right, if it does."""

    def fits(self, opset: int) -> bool:
        if self.revision is None:
            return True
        return opset >= self.revision and onnx.defs.get_schema(self.kind, opset).since_version == self.revision


@dataclass(frozen=True)
class Fused:
    counts: dict[str, int] = field(default_factory=dict)
    """By kind of fusion."""
    declined: dict[str, tuple[str, str]] = field(default_factory=dict)
    """For each node that nearly matched, the kind of fusion and why it was declined."""


def fuse(context: Context, fusions: Sequence[Fusion]) -> Fused:
    """Edit the context's model with those of the fusions that its opset allows, in their order."""
    model, opset = context.model, walk.opset(context.model)
    wanted = [fusion for fusion in fusions if fusion.fits(opset)]
    attentions = [fusion for fusion in wanted if fusion.roots == attention.ROOTS]
    if attentions and any(node.op_type in attention.ROOTS for node in walk.nodes(model.graph)):
        before = edit.copy(model)
        simplify_sizes(context)
        fused = _apply(context, wanted)
        if any(fusion.kind in fused.counts for fusion in attentions):
            return fused
        model.CopyFrom(before)  # Every change must belong to a kind that can be skipped.
        others = _apply(context, [fusion for fusion in wanted if fusion not in attentions])
        return replace(others, declined=fused.declined)
    return _apply(context, wanted)


def _apply(context: Context, fusions: list[Fusion]) -> Fused:
    fused, view = Fused(), View(context)
    for fusion in fusions:
        count = view.sweep(fusion.roots, fusion.pattern)
        fused.declined.update({node: (fusion.kind, reason) for node, reason in view.declined.items()})
        view.declined.clear()
        if count:
            fused.counts[fusion.kind] = count
            view = View(context)
    if fused.counts:  # Matches that share an input may each have built the same nodes.
        merge_duplicates(context)
        prune(context.model)
    return fused
