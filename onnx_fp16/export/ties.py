"""Makes torch break near ties as the exported graph does, so that the two can be compared.

A detector picks its queries with a TopK. On a flat part of a picture many scores are equal, or differ in their last
digit, and torch and onnxruntime then pick different ones. The graph supplies only indices, and torch takes them only if
its own scores at those places are as good as those that it would have picked.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

_NEAR = 1e-5  # Of the largest score that is picked.


class FollowingTies(TorchFunctionMode):
    def __init__(self, choices: Sequence[np.ndarray]) -> None:
        """`choices` has the indices that each TopK of the graph returned."""
        super().__init__()
        self._choices = [torch.from_numpy(np.array(indices)) for indices in choices]

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func not in (torch.topk, torch.Tensor.topk) or not args or not result.values.numel():
            return result
        scores, axis = args[0], args[2] if len(args) > 2 else (kwargs or {}).get("dim", -1)
        slack = _NEAR * float(result.values.nan_to_num(0, 0, 0).abs().max())
        for indices in self._choices:
            if indices.shape == result.indices.shape and indices.max() < scores.shape[axis]:
                theirs = scores.gather(axis, indices)
                if torch.allclose(theirs, result.values, rtol=0, atol=slack):
                    return type(result)((theirs, indices))
        return result
