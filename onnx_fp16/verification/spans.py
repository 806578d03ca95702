"""Says over what span of each input the probes found a model right."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile

from onnx_fp16.samples.probes import Change

Result = tuple[Change, bool]
"""A probe's change, and whether the model got it right."""


def describe(results: Sequence[Result]) -> dict[str, str]:
    """By input, such as "level 0.001× to 4×, a length of up to 64000"."""
    found = {}
    for name in dict.fromkeys(change.input for change, _ in results):
        own = [(change, is_right) for change, is_right in results if change.input == name]
        wrong = {change.span for change, is_right in own if not is_right}
        parts = list(dict.fromkeys(change.span for change, _ in own if change.span and change.span not in wrong))
        if levels := {change.level: is_right for change, is_right in own if change.level}:
            parts.insert(0, _levels(levels))
        found[name] = ", ".join(parts) or "nothing beyond the samples"
    return found


def _levels(is_right: dict[float, bool]) -> str:
    """The span reaches from the samples up to the first level that is wrong, on either side."""
    quieter = sorted((level for level in is_right if level < 1), reverse=True)
    louder = sorted(level for level in is_right if level > 1)
    lowest, highest = ([1.0, *takewhile(is_right.__getitem__, side)][-1] for side in (quieter, louder))
    return f"level {lowest:g}× to {highest:g}×" if lowest < highest else "the samples' level only"
