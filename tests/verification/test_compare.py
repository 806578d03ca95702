"""The error of one output: damage must show, and noise must not."""

import math

import numpy as np
import pytest

from onnx_fp16.verification.compare.error import Terms, difference, relative_error
from onnx_fp16.verification.compare.profile import profile_of
from tests.kit import normal

TOLERANCE, PLAIN = 1e-2, Terms(1e-5)


def needed(reference, candidate):
    """The least tolerance that passes both the error and the gates."""
    return difference(reference, candidate, Terms(1e-5, tolerance=TOLERANCE)).needed


def rounded(values):
    return values.astype(np.float16).astype(np.float32)


def logits():
    values = normal(2, 12, 5000, scale=3) - 68
    values[..., 17] += 15
    return values


def detections(classes):
    rng = np.random.default_rng(0)
    boxes, scores = rng.uniform(0, 640, (1, 4, 500)), rng.uniform(0, 1, (1, classes, 500)) ** 8
    return np.concatenate([boxes, scores], axis=1).astype(np.float32)


def test_the_error_is_the_relative_l2_norm():
    found = difference(np.float32([3, 4]), np.float32([3, 4.5]), PLAIN)
    assert (found.relative_l2, found.max_abs) == (pytest.approx(0.1), 0.5)
    assert found.cosine == pytest.approx(27 / (5 * math.hypot(3, 4.5)))


def test_a_reference_near_zero_is_measured_against_the_floor_and_shows_nothing():
    found = difference(np.full(4, 1e-9, np.float32), np.zeros(4, np.float32), PLAIN)
    assert (found.relative_l2, found.shown) == (pytest.approx(1e-4), False)


def test_huge_values_do_not_overflow_the_norm():
    assert difference(np.float32([3e30]), np.float32([3.3e30]), PLAIN).relative_l2 == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("reference", "candidate"),
    [
        ([1, 2], [1, np.nan]),
        ([1, 2], [1, np.inf]),
        ([1, -1e9], [1, -np.inf]),
        ([1, -np.inf], [1, -6e4]),
        ([1, -np.inf], [1, np.nan]),
        ([1, np.inf], [1, -np.inf]),
        ([1, 2], [[1, 2]]),
    ],
)
def test_no_tolerance_passes_a_value_or_shape_of_another_kind(reference, candidate):
    assert needed(np.float32(reference), np.float32(candidate)) == math.inf


def test_infinities_and_the_masks_that_the_graph_shows_stay_out_of_the_norm():
    reference, candidate = np.float32([2, -3e38, -np.inf]), np.float32([1, -3e4, -np.inf])
    terms = Terms(1e-5, profile_of(lambda: [(reference[None], None)], lambda: [3e38]))
    assert difference(reference, candidate, terms).relative_l2 == 0.5
    assert difference(reference, np.float32([2, -3, -np.inf]), terms).needed == math.inf
    assert difference(reference, candidate, PLAIN).relative_l2 == pytest.approx(1)


@pytest.mark.parametrize("dtype", [np.int64, bool, object])
def test_for_labels_it_is_the_share_that_differs(dtype):
    assert needed(np.array([1, 0, 1, 1], dtype), np.array([1, 0, 1, 0], dtype)) == 0.25


def test_sequences_and_maps_are_compared_through():
    one = np.float32([1])
    assert needed([one, one], [one, 2 * one]) == 1
    assert needed([one, one], [one]) == math.inf
    assert needed([{4: 1.0}], [{4: 1.5}]) == 0.5
    assert needed([{4: 1.0}], [{5: 1.0}]) == math.inf


def erase_top(values):
    np.put_along_axis(values, values.argmax(-1)[..., None], values.mean(), -1)


def add_noise(values):
    values += normal(*values.shape, scale=0.5, seed=9)


def zero_scores(values):
    values[:, 4:] = 0


def zero_one_score(values):
    values[:, 4] = 0


@pytest.mark.parametrize(
    ("reference", "damage"),
    [
        (logits(), erase_top),
        (logits()[:1, :1], erase_top),
        (logits(), add_noise),
        (detections(80), zero_scores),
        (detections(1), zero_scores),
        (detections(80), zero_one_score),
    ],
)
def test_damage_that_the_norm_hides_is_caught(reference, damage):
    candidate = reference.copy()
    damage(candidate)
    assert difference(reference, candidate, PLAIN).relative_l2 < TOLERANCE < needed(reference, candidate)
    assert needed(reference, rounded(reference)) < TOLERANCE


@pytest.mark.parametrize(("rows", "passes"), [(3, True), (12, False)])
def test_a_near_tie_may_change_the_top_choice_but_not_at_every_position(rows, passes):
    reference = logits()
    reference[..., 18] = reference[..., 17] - 0.1
    candidate = reference.copy()
    candidate[:, :rows, 18] += 0.2
    assert (needed(reference[0], candidate[0]) < TOLERANCE) == passes


@pytest.mark.parametrize("shape", [(1, 2048, 7, 7), (8, 768), (2, 40, 384), (1, 1, 20_000), (64, 2)])
@pytest.mark.parametrize("rectify", [False, True])
def test_ordinary_noise_passes_the_second_gate(shape, rectify):
    offsets = normal(1, *shape[1:2], *[1] * len(shape[2:]), seed=2)  # Some channels are then nearly dead.
    reference = normal(*shape) * 0.3 + offsets
    candidate = reference + normal(*shape, scale=2e-3, seed=1)
    if rectify:
        reference, candidate = np.maximum(reference, 0), np.maximum(candidate, 0)
    assert needed(reference, candidate) < TOLERANCE


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_the_plain_error_leaves_out_only_what_is_not_finite_or_a_mask(dtype):
    reference, candidate = np.array([3, 4, -np.inf], dtype), np.array([3, 5, -np.inf], dtype)
    assert relative_error(reference, candidate) == relative_error(reference[:2], candidate[:2]) == 0.2
    assert relative_error(reference[0], candidate[1]) == pytest.approx(2 / 3)
    assert relative_error(reference, np.array([3, 4, 0], dtype)) == np.inf
    assert relative_error(reference[:2], np.array([3, np.nan], dtype)) == np.inf
