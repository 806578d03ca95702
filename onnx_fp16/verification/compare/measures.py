"""How the likeness of two pictures, or of two distributions, is usually stated."""

import math

import numpy as np


def psnr(actual: np.ndarray, expected: np.ndarray, peak: float = 1.0) -> float:
    """The peak signal-to-noise ratio in decibels. It is infinite for equal pictures, and -inf for a broken one."""
    mean_square = float(np.mean(np.square(actual.astype(np.float64) - expected)))
    if not math.isfinite(mean_square):
        return -math.inf
    return 10 * math.log10(peak**2 / mean_square) if mean_square else math.inf


def log_softmax(scores: np.ndarray, are_probabilities: bool = False) -> np.ndarray:
    """Along the last axis. A probability that underflowed to zero would make every divergence infinite."""
    logs = np.log(np.maximum(scores, 1e-38, dtype=np.float64)) if are_probabilities else scores.astype(np.float64)
    logs -= logs.max(-1, keepdims=True)
    return logs - np.log(np.exp(logs).sum(-1, keepdims=True))


def divergences(target_logs: np.ndarray, logs: np.ndarray) -> np.ndarray:
    """KL(target ‖ model) of each row, in nats."""
    target = np.exp(target_logs)
    return np.where(target == 0, 0, target * (target_logs - logs)).sum(-1)
