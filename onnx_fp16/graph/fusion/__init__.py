"""Fusions: several nodes become one operator. To add one, write its pattern and list it in `FUSIONS`."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

import onnx

from onnx_fp16.graph import walk
from onnx_fp16.graph.fusion import gelu, norms, skip_norm
from onnx_fp16.graph.fusion.view import Pattern, View
from onnx_fp16.graph.passes import Context

__all__ = ["FUSIONS", "Fused", "fuse"]


@dataclass(frozen=True)
class Fusion:
    kind: str
    level: int
    roots: tuple[str, ...]
    """The operators that a match can start from."""
    pattern: Pattern
    revision: int | None = None
    """For a standard operator, which `kind` then names: the revision that CUDA has a kernel for."""

    def fits(self, opset: int) -> bool:
        if self.revision is None:
            return True
        return opset >= self.revision and onnx.defs.get_schema(self.kind, opset).since_version == self.revision


FUSIONS = (
    Fusion("LayerNormalization", 1, norms.ROOTS, norms.layer_norm, revision=17),
    Fusion("RMSNormalization", 1, norms.ROOTS, norms.rms_norm, revision=23),
    Fusion("Gelu", 1, gelu.ROOTS, gelu.gelu, revision=20),
    Fusion("BiasGelu", 2, ("Gelu", *gelu.ROOTS), gelu.bias_gelu),
    Fusion("SkipLayerNormalization", 2, skip_norm.ROOTS, skip_norm.skip_layer_norm),
    Fusion("SkipSimplifiedLayerNormalization", 2, skip_norm.ROOTS, skip_norm.skip_rms_norm),
)


@dataclass(frozen=True)
class Fused:
    counts: dict[str, int] = field(default_factory=dict)
    """By kind of fusion."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Why a kind that the graph has a place for was not applied."""


def fuse(context: Context, level: int, has_cuda: bool, skip: Collection[str] = ()) -> Fused:
    """Edit the context's model with the fusions up to `level`, apart from the kinds in `skip`."""
    fused, opset = Fused(), walk.opset(context.model)
    view = View(context)
    for fusion in FUSIONS:
        if fusion.level > level or fusion.kind in skip or not fusion.fits(opset):
            continue
        if count := view.sweep(fusion.roots, fusion.pattern):
            fused.counts[fusion.kind] = count
            view = View(context)
    return fused
