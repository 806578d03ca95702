"""Tells from the rows' scores whether a model amplifies rounding errors unevenly, and how much room that needs.

Most models give about the same error on every row. A few give ten times more on one row in twenty, as a text
recogniser does where two letters are nearly tied. Then the worst of a few rows is far from the worst of many.
"""

from __future__ import annotations

import math

import numpy as np

_UNEVEN = 4  # Chance alone seldom puts the worst row this far above the median, even if a row is a single number.
WIDEST_SPREAD = 8
_FEWEST_ROWS = 4
_ROWS_TO_COME = 1000


def headroom(scores: np.ndarray) -> float:
    """How many times the worst score may grow over the next thousand rows. It is 1 if the scores are even.

    The tail is taken to follow a power law, which passes through the median and the worst row.
    """
    if len(scores) < _FEWEST_ROWS or not np.isfinite(scores).all():
        return 1.0
    median = float(np.median(scores))
    if not median or scores.max() < _UNEVEN * median:
        return 1.0
    exponent = math.log(_ROWS_TO_COME / len(scores)) / math.log(len(scores) / 2)
    return min(float(scores.max() / median) ** min(max(exponent, 0.0), 1.0), WIDEST_SPREAD)
