"""Lets a trace read the attention mask with one Gather, and build none where there is nothing to mask.

transformers looks each pair of a row and a key up in the mask, with indices that broadcast. That exports as a dozen
nodes round a GatherND, each of them a GPU call. The rows are simply all rows, so only the keys need looking up.

For an encoder that is given no mask, transformers builds one of zeros, but only while it is traced. That one would keep
the attention from being fused.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch


@contextmanager
def plain_padding_masks() -> Iterator[None]:
    masking = sys.modules.get("transformers.masking_utils")
    ours = {"padding_mask_function": _padding_mask_function, "_ignore_bidirectional_mask_sdpa": _masks_nothing}
    with ExitStack() as patches:
        for name, function in ours.items():
            if hasattr(masking, name):
                patches.enter_context(patch.object(masking, name, function))
        yield


def _masks_nothing(padding_mask: torch.Tensor | None, kv_length: int, local_attention_size: int | None = None) -> bool:
    return padding_mask is None and local_attention_size is None


def _padding_mask_function(mask: torch.Tensor) -> Callable[..., torch.Tensor]:
    def look_up(rows: Any, heads: Any, queries: Any, keys: Any) -> torch.Tensor:
        if isinstance(keys, torch.Tensor) and keys.ndim == rows.ndim == 4 and mask.ndim == 2:
            return mask.index_select(1, keys.flatten()).unsqueeze(1).unsqueeze(1)
        return mask[rows, keys]

    return look_up
