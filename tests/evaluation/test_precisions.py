"""What runs, in which precision, and what a loss leads to."""

import json
from dataclasses import replace

import numpy as np
import pytest

from onnx_fp16 import InputError, VerificationError, evaluate
from onnx_fp16.runtime.runner import Runner
from tests.evaluation.models import (
    FP32,
    SIMULATED,
    UNCHECKED,
    byte_data,
    byte_lstm,
    classifier,
    labelled,
    log_softmax,
    logits_of,
    overflowing,
)
from tests.kit import save

DATA, LOGITS = labelled()
FORCED = replace(SIMULATED, op_allow_list=["MatMul"])


def test_an_fp32_model_is_converted_on_the_data_and_both_are_scored():
    result = evaluate(classifier(), DATA, SIMULATED)
    assert (result.method, result.rows, result.conversion.samples) == ("simulated", 50, "given")
    assert result.metrics["accuracy"] == {"fp32": 0.8, "fp16": 0.8, "difference": 0, "higher_is_better": True}
    assert list(result.metrics) == ["accuracy", "f1", "agreement", "kl"]
    assert 0 < result.metrics["kl"]["fp16"] < 1e-5


def test_with_fp16_off_nothing_is_converted():
    result = evaluate(classifier(), DATA, FP32, metrics=["accuracy", "agreement"], baseline=False)
    assert (result.method, result.conversion) == (None, None)
    assert [(score["fp32"], score["fp16"]) for score in result.metrics.values()] == [(0.8, None), (None, None)]
    assert "'agreement' is left empty" in result.warnings[0]


def test_without_a_baseline_fp16_is_scored_alone():
    result = evaluate(classifier(), DATA, SIMULATED, baseline=False)
    assert (result.metrics["accuracy"]["fp32"], result.metrics["accuracy"]["fp16"]) == (None, 0.8)
    assert result.changed_count is None


@pytest.mark.parametrize("config", [UNCHECKED, FORCED], ids=["unchecked", "failed its check"])
def test_an_overflow_shows_as_a_loss(config):
    result = evaluate(overflowing(), DATA, config)
    overflows = (abs(DATA["x"]) * 200 * 200 > 65520).any(axis=1)
    assert result.non_finite_rows == {"fp32": 0, "fp16": overflows.sum()}
    assert [change["row"] for change in result.changed] == overflows.nonzero()[0].tolist()
    assert result.metrics["accuracy"]["fp16"] == ((LOGITS.argmax(1) == DATA["labels"]) & ~overflows).mean() < 0.3
    assert result.conversion.verdict == ("failed" if config.verify else "unverified")
    assert json.loads(result.to_json())["metrics"]["kl"]["fp16_reason"] == "undefined (NaN)"


def test_the_usual_conversion_avoids_that_loss():
    assert evaluate(overflowing(), DATA, SIMULATED, max_drop=0.001).verdict == "passed"


@pytest.mark.parametrize("config", [SIMULATED, FP32])
def test_a_model_that_is_already_fp16_is_taken_as_it_is(convert, config):
    half, _ = convert(overflowing(), verify=False, keep_io_types=False)
    result = evaluate(half, DATA, config)
    assert (result.method, result.conversion, result.metrics["accuracy"]["fp32"]) == ("simulated", None, None)
    assert result.metrics["accuracy"]["fp16"] < 0.3
    beside = evaluate(half, DATA, config, reference=overflowing(), metrics="perplexity").metrics["perplexity"]
    assert beside["fp32"] == pytest.approx(np.exp(-log_softmax(LOGITS)[range(50), DATA["labels"]].mean()), rel=1e-6)
    twice = evaluate(half, DATA, config, reference=half).metrics["accuracy"]
    assert twice["fp32"] == twice["fp16"] < 0.3


@pytest.mark.parametrize("metric", ["accuracy", "kl", "perplexity"])
def test_a_loss_beyond_max_drop_raises_with_the_result(metric):
    with pytest.raises(VerificationError, match=metric) as caught:
        evaluate(overflowing(), DATA, UNCHECKED, metrics=metric, max_drop=0.1)
    assert caught.value.report.verdict == "failed"


def test_max_drop_cannot_pass_for_lack_of_a_comparison():
    with pytest.raises(InputError, match="only fp16 would run"):
        evaluate(classifier(), DATA, SIMULATED, baseline=False, max_drop=0.1)
    with pytest.raises(VerificationError, match="nothing was shown"):
        evaluate(classifier(), labelled(8)[0], UNCHECKED, metrics="neighbours", max_drop=0.1)


@pytest.mark.parametrize(("config", "width"), [(SIMULATED, 16), (FP32, 13)])
def test_the_fp16_flag_also_decides_the_padding(monkeypatch, config, width):
    model, data, widths, original = byte_lstm(), byte_data(20), [], Runner.run

    def spy(self, feed, *rest, **options):
        widths.append(feed["token_bytes"].shape[2])
        return original(self, feed, *rest, **options)

    monkeypatch.setattr(Runner, "run", spy)
    score = evaluate(model, data, config).metrics["kl"]
    soft = data["soft_labels"]
    expected = (soft * (np.log(soft) - log_softmax(logits_of(model, data)))).sum(1).mean()
    assert widths[-1] == width
    assert score["fp32"] == pytest.approx(expected, rel=1e-5)
    assert score["fp16"] == (pytest.approx(expected, rel=5e-3) if config.fp16 else None)


@pytest.fixture
def files(tmp_path):
    np.savez(tmp_path / "data.npz", **DATA)
    (tmp_path / "unchecked.toml").write_text('verify = false\nprovider = "simulated"')
    model = save(overflowing(), tmp_path / "model.onnx")
    return "evaluate", model, "--data", tmp_path / "data.npz", "--config", tmp_path / "unchecked.toml"


def test_the_command_shows_both_precisions_and_exits_1_only_past_max_drop(cli, files, tmp_path):
    status, out, _ = cli(*files, "--metric", "accuracy", "--max-drop", "0.01", "--report", tmp_path / "r.json")
    report = json.loads((tmp_path / "r.json").read_text())
    score = report["metrics"]["accuracy"]
    assert (status, report["method"], report["verdict"], report["schema_version"]) == (1, "simulated", "failed", 1)
    assert f"accuracy 0.8000 {score['fp16']:.4f} {score['difference']:.4f}" in " ".join(out.split())
    assert "simulated" in out and report["changed"][0]["place"] in out
    assert cli(*files)[0] == 0
    assert cli(*files, "--metric", "accuracy", "--max-drop", -score["difference"])[0] == 0


def test_the_command_writes_over_no_source(cli, files, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "kept.csv").write_text("mine")
    for option, name in (("--report", "config.json"), ("--predictions", "kept.csv"), ("--report", "r.docx")):
        status, _, err = cli(*files, option, tmp_path / name)
        assert status == 2 and name in err
    assert (tmp_path / "config.json").read_text() + (tmp_path / "kept.csv").read_text() == "{}mine"
    assert cli(*files, "--predictions", tmp_path / "kept.csv", "--force")[0] == 0
    assert len((tmp_path / "kept.csv").read_text().splitlines()) == 51
