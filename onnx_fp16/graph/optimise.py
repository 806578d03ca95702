"""Runs the passes of an optimisation level."""

from __future__ import annotations

from collections import Counter

from onnx_fp16.graph.passes import Context
from onnx_fp16.graph.passes.casts import simplify_casts
from onnx_fp16.graph.passes.constants import lift_constants
from onnx_fp16.graph.passes.conv_batchnorm import fold_batchnorm
from onnx_fp16.graph.passes.dead import remove_dead
from onnx_fp16.graph.passes.duplicates import merge_duplicates
from onnx_fp16.graph.passes.folding import fold_constants
from onnx_fp16.graph.passes.identities import bypass_identities
from onnx_fp16.graph.passes.idle import bypass_idle_steps
from onnx_fp16.graph.passes.respelling import multiply_outer_products, respell_rms_norms
from onnx_fp16.graph.passes.shape_folding import fold_shapes

_LEVEL_1 = (
    lift_constants,
    bypass_identities,
    remove_dead,
    fold_constants,
    fold_shapes,
    fold_batchnorm,
    merge_duplicates,
    remove_dead,
)
_LEVEL_2 = (bypass_idle_steps, *_LEVEL_1)
_RESPELLINGS = (respell_rms_norms, multiply_outer_products)
_MAX_ROUNDS = 12  # Each round lets shape inference see a little further.


def run_passes(context: Context, level: int) -> dict[str, int]:
    """Edit the context's model. Returns the number of changes by pass."""
    counts = Counter({simplify_casts.__name__: simplify_casts(context)})
    for _ in range(_MAX_ROUNDS if level else 0):
        before = counts.total()
        for run in _LEVEL_1 if level == 1 else _LEVEL_2:
            counts[run.__name__] += run(context)
        if counts.total() == before:
            break
    for run in _RESPELLINGS if level else ():
        counts[run.__name__] += run(context)
    return dict(+counts)
