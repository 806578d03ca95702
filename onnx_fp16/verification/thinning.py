"""A probe's error is measured on a part of a huge output, such as 512 tokens' logits. All of it must be finite."""

from __future__ import annotations

import numpy as np

_MOST_ELEMENTS = 2**21


def is_thinned(reference: np.ndarray) -> bool:
    """An output with an infinity is kept whole, to show where a candidate may have one."""
    return reference.size > _MOST_ELEMENTS and reference.dtype.kind == "f" and bool(np.isfinite(reference).all())


def thinned(values: np.ndarray) -> np.ndarray:
    """Every few rows along the longest axis that is not the last, back from its end."""
    axis = int(np.argmax(values.shape[:-1])) if values.ndim > 1 else 0
    stride = -(-values.size // _MOST_ELEMENTS)
    return values.take(np.arange((values.shape[axis] - 1) % stride, values.shape[axis], stride), axis)
