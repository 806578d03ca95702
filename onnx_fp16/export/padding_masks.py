"""Lets a trace read the attention mask with one Gather.

transformers looks each pair of a row and a key up in the mask, with indices that broadcast. That exports as a dozen
nodes round a GatherND, each of them a GPU call. The rows are simply all rows, so only the keys need looking up.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import torch


def plain_padding_masks() -> AbstractContextManager[object]:
    masking = sys.modules.get("transformers.masking_utils")
    if not hasattr(masking, "padding_mask_function"):
        return nullcontext()
    return patch.object(masking, "padding_mask_function", _padding_mask_function)


def _padding_mask_function(mask: torch.Tensor) -> Callable[..., torch.Tensor]:
    def look_up(rows: Any, heads: Any, queries: Any, keys: Any) -> torch.Tensor:
        if isinstance(keys, torch.Tensor) and keys.ndim == rows.ndim == 4 and mask.ndim == 2:
            return mask.index_select(1, keys.flatten()).unsqueeze(1).unsqueeze(1)
        return mask[rows, keys]

    return look_up
