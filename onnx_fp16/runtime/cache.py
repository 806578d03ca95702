"""Feeds a decoder its own key-value cache."""

from __future__ import annotations

import numpy as np

from onnx_fp16.graph.interface import cache_pairs
from onnx_fp16.runtime.session import Feed, Outputs


def next_step(feed: Feed, outputs: Outputs) -> Feed:
    """The feed for the next token, chosen greedily. Inputs and outputs have optimum's names."""
    following = dict(feed)
    for past, present in cache_pairs(feed, outputs).items():
        if outputs[present].size:  # A merged decoder returns the encoder's cache only once.
            following[past] = outputs[present]
    prefix = "decoder_" if "decoder_input_ids" in feed else ""
    ids, mask = f"{prefix}input_ids", f"{prefix}attention_mask"
    if ids in feed:
        logits = outputs.get("logits")
        chosen = logits[:, -1:].argmax(-1) if logits is not None and logits.ndim == 3 else feed[ids][:, -1:]
        following[ids] = chosen.astype(feed[ids].dtype)
    if mask in feed:
        following[mask] = np.concatenate([feed[mask], np.ones_like(feed[mask][:, :1])], axis=1)
    for positions in ("position_ids", "cache_position"):
        if positions in feed:
            following[positions] = feed[positions][..., -1:] + 1
    if "use_cache_branch" in feed:
        following["use_cache_branch"] = np.ones_like(feed["use_cache_branch"])
    return following
