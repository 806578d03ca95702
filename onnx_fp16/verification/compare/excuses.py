"""The kinds of thing that a verdict may leave out. Each rests on evidence from the fp32 model, and is counted."""

from __future__ import annotations

from onnx_fp16.report import Excuse

PADDING = "padding"
STAND_IN = "mask stand-in"
NEAR_ZERO = "near zero"
NEAR_TIE = "near tie"

_REASONS = {
    PADDING: "these padded positions depend on the size of the mask's constant, so they only had to be finite",
    STAND_IN: "a smaller value stands in for a mask of -1e9 or below, and is still far below all real values",
    NEAR_ZERO: "the reference is below atol on these samples, so the error was measured against atol",
    NEAR_TIE: "the choice changed between scores that the fp32 model nearly ties",
}


def excuse(kind: str, where: str, count: int, total: int) -> Excuse:
    return Excuse(kind, where, count, total, _REASONS[kind])
