"""Checks on the numbers that callers pass."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

from onnx_fp16.errors import InputError


def positive(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{name} must be a whole number, 1 or more, not {value!r}.")
    return int(value)


def allowance(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise InputError(f"{name} must be a finite number, 0 or more, not {value!r}.")
    return float(value)
