"""The second gate: damage that one norm over the whole output hides.

Each check gives the least tolerance that it would pass, which is its own figure divided by how much
looser than the tolerance it is.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

_CENTRED, _MANY_CHANNELS, _ONE_CHANNEL, _TOP_GAP, _TOP_DROP = 10, 20, 40, 4, 50
_LEAST_PROBABILITY = 1e-7


def norm(values: np.ndarray) -> float:
    flat = values.reshape(-1)
    return math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64))


def hidden_damage(
    expected: np.ndarray, error: np.ndarray, ordinary: np.ndarray, atol: float
) -> Iterator[tuple[float, str]]:
    """Both arrays are zero where the reference is not `ordinary`."""
    yield 0.0, ""
    if expected.ndim and expected.shape[-1] > 1:
        rows, errors, valid = (array.reshape(-1, expected.shape[-1]) for array in (expected, error, ordinary))
        counts = np.maximum(valid.sum(-1, keepdims=True), 1).astype(rows.dtype)
        centred, centred_errors = ((array - array.sum(-1, keepdims=True) / counts) * valid for array in (rows, errors))
        # A language model's logits share an offset of -68 that a Softmax ignores. The floor spares
        # outputs that are all offset.
        spread = max(norm(centred), 0.02 * norm(rows))
        figure = norm(centred_errors) / spread
        yield figure / _CENTRED, f"its error is {figure:.2e} once each row's mean is taken off"
        if rows.min() >= 0 and np.allclose(rows.sum(-1), 1, atol=1e-3):
            yield _top_probability(rows, errors)
        else:
            yield _top_choice(rows, centred, centred_errors, spread / math.sqrt(valid.sum()))
    for axis in sorted({1, expected.ndim - 1}) if expected.ndim > 1 else ():
        yield _channels(expected, error, axis, atol)


def near_tie_tolerance(gap: np.ndarray, scale: np.ndarray | float) -> float:
    """The least tolerance at which values this far apart count as tied."""
    return float((gap / np.maximum(scale, 1e-30)).max(initial=0)) / _TOP_GAP


def _top_probability(rows: np.ndarray, errors: np.ndarray) -> tuple[float, str]:
    """Judged on logarithms, so that a Softmax at the end does not change what counts as a tie."""
    logits, theirs = (np.log(np.maximum(values, _LEAST_PROBABILITY)) for values in (rows, rows + errors))
    return _top_choice(logits, logits - logits.mean(-1, keepdims=True), theirs - logits, 1.0)


def _top_choice(rows: np.ndarray, centred: np.ndarray, errors: np.ndarray, rms: float) -> tuple[float, str]:
    best, chosen = centred.argmax(-1), (centred + errors).argmax(-1)
    changed = np.flatnonzero(best != chosen)
    best, chosen = best[changed], chosen[changed]
    height = np.maximum(np.maximum(centred[changed, best], rms), 0.1 * np.abs(rows[changed, best]))
    gap = centred[changed, best] - centred[changed, chosen]
    # A near tie excuses the change, unless the best has dropped far below its rival.
    drop = float(((errors[changed, chosen] - errors[changed, best]) / height).max(initial=0))
    # As with labels, a share of the rows up to the tolerance may differ for any reason.
    shares = np.arange(1, len(changed) + 1) / len(rows)
    disagreement = float(np.minimum(np.sort(gap / height / _TOP_GAP)[::-1], shares).max(initial=0))
    needed = max(disagreement, drop / _TOP_DROP)
    return needed, f"its top-1 choice changes in {len(changed):,} of {len(rows):,} rows, not only in near ties"


def _channels(expected: np.ndarray, error: np.ndarray, axis: int, atol: float) -> tuple[float, str]:
    """As when a detector's scores, beside its pixel coordinates, are lost."""
    count = expected.shape[axis]
    each = expected.size // max(count, 1)
    if count < 2 or each < (4 if count <= 16 else 8):
        return 0.0, ""
    views = (array.reshape(math.prod(expected.shape[:axis]), count, -1) for array in (expected, error))
    sizes, errors = (np.sqrt(np.einsum("acb,acb->c", view, view, dtype=np.float64) / each) for view in views)
    relative = np.where(errors > 10 * atol, errors / np.maximum(sizes, max(10 * atol, 1e-30)), 0)
    # Among many channels one is near zero by chance, and ordinary noise swamps it. Damage differs from
    # that by being far above the noise, or by hitting a tenth of the channels.
    noise = np.quantile(errors[errors > 0], 0.25) if (errors > 0).sum() > count // 2 else 0.0
    widespread = relative <= np.sort(relative)[-math.ceil(count / 10)]
    needed = np.where(widespread, relative / _MANY_CHANNELS, (errors > 20 * noise) * relative / _ONE_CHANNEL)
    worst = int(needed.argmax())
    return needed[worst], f"channel {worst} of its axis {axis} has an error of {relative[worst]:.2e}"
