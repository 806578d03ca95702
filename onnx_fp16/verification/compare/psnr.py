"""The peak signal-to-noise ratio, which is how the likeness of two pictures is usually stated."""

import math

import numpy as np


def psnr(actual: np.ndarray, expected: np.ndarray, peak: float = 1.0) -> float:
    """In decibels. It is infinite for equal pictures, and minus infinity if a value is not finite."""
    mean_square = float(np.mean(np.square(actual.astype(np.float64) - expected)))
    if not math.isfinite(mean_square):
        return -math.inf
    return 10 * math.log10(peak**2 / mean_square) if mean_square else math.inf
