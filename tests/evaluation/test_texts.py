"""Texts through a tokenizer, their labels, and the saved predictions."""

import csv
import json

import pytest

from onnx_fp16 import InputError, evaluate, optimize
from tests.evaluation.models import FP32, SIMULATED, UNCHECKED, encoder, text_folder

TEXTS = ["good film", "bad", "fine but dull and bad film", "é", "good"]
LABELS = [1, 0, 0, 1, 0]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return text_folder(tmp_path_factory.mktemp("model"))


def table(folder, labels=LABELS, texts=TEXTS):
    with (folder / "data.csv").open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream).writerows([("text", "label"), *zip(texts, labels, strict=True)])
    return folder / "data.csv"


def accuracy(model, data, config=FP32):
    return evaluate(model, data, config).metrics["accuracy"]["fp16" if config.fp16 else "fp32"]


@pytest.mark.parametrize("spelling", [("0", "1"), ("negative", " POSITIVE"), ("0.0", "1,0"), ("FALSE", "True")])
def test_labels_are_numbers_or_names(model, tmp_path, spelling):
    assert accuracy(model, table(tmp_path, [spelling[label] for label in LABELS])) == 0.8


def test_an_unknown_label_is_named_with_its_line(model, tmp_path):
    with pytest.raises(InputError, match=r"line 4: the label 'negativ' .* Did you mean 'Negative'"):
        accuracy(model, table(tmp_path, [1, 0, "negativ", 1, 0]))


def test_names_that_are_numbers_beat_indices(tmp_path):
    model = text_folder(tmp_path / "model", names=("1", "2"))
    assert accuracy(model, table(tmp_path, [label + 1 for label in LABELS])) == 0.8


def test_a_model_may_be_a_folder_converted_or_not(model, tmp_path):
    folder = model.parents[1]
    assert accuracy(folder, table(tmp_path), SIMULATED) == 0.8
    optimize(folder, tmp_path / "half", UNCHECKED)
    assert accuracy(tmp_path / "half", table(tmp_path), SIMULATED) == 0.8


def test_a_fixed_shape_is_filled(tmp_path):
    assert accuracy(text_folder(tmp_path / "model", encoder(axes="2,12")), table(tmp_path)) == 0.8


def test_python_gives_pairs_or_records(model):
    assert accuracy(model, zip(TEXTS, LABELS, strict=True)) == 0.8
    assert accuracy(model, [{"sentence": t, "label": n, "idx": 0} for t, n in zip(TEXTS, LABELS, strict=True)]) == 0.8


def test_records_may_hold_soft_labels(model, tmp_path):
    (tmp_path / "d.jsonl").write_text('{"text": "unknown", "soft_labels": [1, 0]}')
    assert evaluate(model, tmp_path / "d.jsonl", FP32).metrics["kl"]["fp32"] == pytest.approx(0.693147)


def test_embeddings_need_no_labels_that_are_classes(model, tmp_path):
    result = evaluate(model, table(tmp_path, "abcde"), UNCHECKED, metrics="cosine")
    assert (result.output, result.metrics["cosine"]["fp16"]) == ("hidden", pytest.approx(1, abs=1e-6))


def test_saved_predictions_hold_no_formula(model, tmp_path):
    texts = ["=1+1 good", "+bad", "-bad", "@good", "bad;=2+2"]
    data = table(tmp_path, texts=texts)
    for name in ("p.csv", "p.jsonl"):
        evaluate(model, data, UNCHECKED, predictions=tmp_path / name)
    with (tmp_path / "p.csv").open(encoding="utf-8-sig", newline="") as stream:
        rows = list(csv.DictReader(stream))
    assert [row["text"] for row in rows] == ["'=1+1 good", "'+bad", "'-bad", "'@good", "bad;'=2+2"]
    assert [row["fp16"] for row in rows] == ["Positive", "Negative", "Negative", "Positive", "Negative"]
    assert [json.loads(line)["text"] for line in (tmp_path / "p.jsonl").read_text().splitlines()] == texts
    with pytest.raises(InputError, match="source files"):
        evaluate(model, data, FP32, predictions=data, force=True)


def test_a_checkpoint_scores_as_it_does_in_transformers(tmp_path):
    from tests.export import tiny_models

    folder = tiny_models.bert(tmp_path / "bert", "ForSequenceClassification")
    network = tiny_models.transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    batch = tiny_models.tokenizer()(TEXTS, padding=True, return_tensors="pt")
    loss = network(**batch, labels=tiny_models.torch.tensor(LABELS)).loss
    score = evaluate(folder, table(tmp_path), UNCHECKED, metrics="perplexity").metrics["perplexity"]
    assert score["fp32"] == pytest.approx(loss.exp().item(), rel=1e-5)
    assert score["fp16"] == pytest.approx(score["fp32"], rel=5e-3)


@pytest.mark.hub
def test_an_address_brings_its_tokenizer():
    pytest.importorskip("transformers", reason="needs the export extra")
    result = evaluate("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx", TEXTS, UNCHECKED, metrics="cosine")
    assert 0.9999 < result.metrics["cosine"]["fp16"] < 1
