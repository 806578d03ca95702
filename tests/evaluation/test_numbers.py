"""Models that predict numbers, or a sound."""

import numpy as np
import pytest

from onnx_fp16 import InputError, OptimizationConfig, VerificationError, evaluate, optimize
from onnx_fp16.evaluation.tasks.sound import mel_distance
from tests.kit import normal, parse

X = normal(50, 8)


def regressor(columns=1, gain=1.0):
    weights = normal(8, columns) * np.float32(gain)
    return parse(
        f"(float[N,8] x) => (float[N,{columns}] out) {{ out = Gemm(x, w, b) }}", w=weights, b=[13.0 * gain] * columns
    )


@pytest.mark.parametrize("columns", [1, 3])
def test_errors_against_labels(columns):
    misses = normal(50, columns, seed=3)
    labels = X @ normal(8, columns) + 13 + misses
    scores = evaluate(regressor(columns), {"x": X, "labels": labels.squeeze()}).metrics
    expected = {
        "rmse": np.sqrt(np.mean(misses**2)),
        "mae": abs(misses).mean(),
        "r2": np.mean(1 - (misses**2).mean(0) / labels.var(0)),
    }
    assert {name: score["fp32"] for name, score in scores.items()} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("columns", [1, 3])
def test_answers_that_are_halved_fail_without_labels(tmp_path, columns):
    optimize(regressor(columns, gain=0.5), tmp_path / "half.onnx", OptimizationConfig(verify=False))
    with pytest.raises(VerificationError, match="relative_error is worse in fp16 by 0.(5|499)"):
        evaluate(tmp_path / "half.onnx", {"x": X}, reference=regressor(columns), max_drop=0.005)


@pytest.mark.parametrize("metric", ["cosine", "agreement", "kl"])
def test_a_metric_that_does_not_fit_is_refused(metric):
    with pytest.raises(InputError, match="does not fit 'out'"):
        evaluate(regressor(), {"x": X, "labels": X[:, 0]}, metrics=metric)


def test_one_score_with_two_classes_is_still_a_classifier():
    assert evaluate(regressor(), {"x": X, "labels": np.ones(50, int)}).metrics["accuracy"]["fp32"] == 1


def test_a_table_with_its_targets(tmp_path):
    rows = np.hstack([X, X @ normal(8, 1) + 14])
    np.savetxt(tmp_path / "t.csv", rows, delimiter=";", header=";".join([*"abcdefgh", "Price"]), comments="")
    result = evaluate(regressor(), tmp_path / "t.csv", label_column="price", predictions=tmp_path / "p.csv")
    assert (result.rows, result.metrics["mae"]["fp32"]) == (50, pytest.approx(1, rel=1e-4))
    assert (tmp_path / "p.csv").read_text("utf-8-sig").startswith('row,place,label,fp32,fp16\n0,"t.csv, line 2",')


def test_the_mel_distance_hears_a_gain_and_not_a_shift():
    noise = normal(22050)
    assert mel_distance(noise * 2, noise, 22050) == pytest.approx(6, abs=0.3)
    assert mel_distance(np.roll(noise, 1), noise, 22050) < 0.3


def test_a_waveform_is_scored_by_it():
    model = parse("(float[N,1,T] x) => (float[N,1,T] y) { y = Conv<pads=[1,1]>(x, w) }", w=normal(1, 1, 3))
    (name, score), *others = evaluate(model, {"x": normal(2, 1, 4000)}).metrics.items()
    assert (name, others, 0 < score["fp16"] < 0.1) == ("mel_distance", [], True)


def test_the_bands_of_the_mel_distance_follow_the_rate():
    model = parse("(float[N,1,T] x) => (float[N,1,T] y) { y = Conv<pads=[1,1]>(x, w) }", w=normal(1, 1, 3))
    names = ["mel_distance", "mel_distance@22050", "mel_distance@8000"]
    scores = evaluate(model, {"x": normal(2, 1, 4000)}, metrics=names).metrics
    usual, named, other = (scores[name]["fp16"] for name in names)
    assert usual == named != other


def test_another_output_can_be_scored():
    model = parse("(float[N,8] x) => (float[N,1] a, float[N,1] b) { a = MatMul(x, w) b = Neg(a) }", w=normal(8, 1))
    data, config = {"x": X, "labels": -X @ normal(8, 1)}, OptimizationConfig(fp16=False)
    r2 = [evaluate(model, data, config, metrics="r2", output_name=name).metrics["r2"]["fp32"] for name in "ab"]
    assert r2[0] < 0 and r2[1] == pytest.approx(1)
