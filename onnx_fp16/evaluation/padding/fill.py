"""Lengthens a feed along an axis, and cuts outputs back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_fp16.evaluation.padding.axes import Axis, may_hold_lengths
from onnx_fp16.interface import Interface, names_target
from onnx_fp16.interface.roles import Role
from onnx_fp16.runtime.feeds import Feed, Outputs

IGNORED = -100
"""The label of a position that does not count, as in torch's losses."""

_ADDED_MASK = -1e4  # Finite in fp16, and still zero after a softmax.

Cuts = dict[tuple[str, int], int]
"""For an output and one of its axes, how much to drop from the end."""


@dataclass(frozen=True)
class Fill:
    """What the new positions hold, where models differ."""

    mask: float = 0
    inner_length: int = 0
    """Of a padding token, in lengths such as the bytes of each token."""


def fills(axis: Axis, interface: Interface) -> list[Fill]:
    """The likeliest first. A mask may mark padding with 0 or with 1, or be added to scores."""
    specs = [interface.tensors[name] for name, _ in axis.places]
    masks = [spec for spec in specs if spec.role is Role.MASK]
    found = [Fill()]
    if any(spec.role is Role.LENGTH for spec in specs):  # A mean over no bytes is NaN.
        found.append(Fill(inner_length=1))
    if masks:
        found.append(Fill(mask=1))
    if masks and all(spec.dtype.kind == "f" for spec in masks):
        found.append(Fill(mask=_ADDED_MASK))
    return found


def extended(feed: Feed, axis: Axis, extra: int, fill: Fill, interface: Interface, noisy: bool = False) -> Feed:
    """With `noisy`, the new data is random, so that only a model that ignores it gives the same outputs."""
    result, rng = dict(feed), np.random.default_rng(0)
    for name, index in axis.places:
        spec, values = interface.tensors[name], np.asarray(result[name])
        shape = (*values.shape[:index], extra, *values.shape[index + 1 :])
        if spec.role is Role.MASK:
            tail = np.full(shape, fill.mask)
        elif spec.role is Role.POSITIONS:  # Counting on could leave the table.
            tail = np.repeat(values.take([-1], index), extra, index)
        elif may_hold_lengths(spec) and spec.role is not Role.IDS:
            tail = np.full(shape, fill.inner_length)
        elif names_target(name) and spec.role is not Role.IDS:
            tail = np.full(shape, IGNORED if values.dtype.kind == "i" else 0)
        elif values.dtype.kind in "OUS":
            tail = np.full(shape, "?" * noisy)
        elif spec.pad_id is not None or not noisy:
            tail = np.full(shape, spec.pad_id or 0)
        elif values.dtype.kind == "f":
            tail = rng.standard_normal(shape) * (1 + np.abs(values).max(initial=0))
        else:
            tail = rng.integers(0, spec.rows or int(values.max(initial=0)) + 1, shape)
        result[name] = np.concatenate([values, tail.astype(values.dtype)], index)
    return result


def growth(plain: Outputs, padded: Outputs) -> Cuts:
    return {
        (name, index): after - before
        for name, value in plain.items()
        if isinstance(value, np.ndarray) and value.ndim == np.ndim(padded[name])
        for index, (before, after) in enumerate(zip(value.shape, padded[name].shape, strict=True))
        if after > before
    }


def cut(outputs: Mapping[str, Any], cuts: Cuts) -> Outputs:
    result = dict(outputs)
    for (name, index), extra in cuts.items():
        if name in result:
            result[name] = result[name][(slice(None),) * index + (slice(-extra),)]
    return result
