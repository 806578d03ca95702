"""The range of a stored tensor, found in one pass over its chunks."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from onnx_fp16.storage import tensors

MASK_MAGNITUDE = 1e9
"""From here on a value can stand for "minus infinity" in a mask."""


@dataclass(frozen=True)
class Stats:
    peak: float
    """The largest finite magnitude."""
    ordinary_peak: float
    """The largest magnitude below `MASK_MAGNITUDE`."""
    rms: float
    """The root mean square of the elements below `MASK_MAGNITUDE`."""
    has_infinity: bool


def measure(tensor: TensorProto) -> Stats:
    peak = ordinary_peak = squares = 0.0
    has_infinity = False
    for values in tensors.value_chunks(tensor, in_order=False):
        top = max(float(values.max()), -float(values.min()))
        if not top < MASK_MAGNITUDE:  # NaN comes this way too.
            has_infinity |= bool(np.isinf(values).any())
            sizes = np.abs(values[np.isfinite(values)]).astype(np.float64)
            peak = max(peak, float(sizes.max(initial=0)))
            values = sizes[sizes < MASK_MAGNITUDE]
            top = float(values.max(initial=0))
        ordinary_peak = max(ordinary_peak, top)
        wide = values.astype(np.float32, copy=False)
        squares += float(np.einsum("i,i", wide, wide))  # `dot` would wake BLAS's threads.
    rms = math.sqrt(squares / max(tensors.element_count(tensor), 1))
    return Stats(max(peak, ordinary_peak), ordinary_peak, rms, has_infinity)
