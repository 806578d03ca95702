"""Feeds from files and from Python."""

import numpy as np
import pytest

from onnx_fp16 import InputError, evaluate, progress
from onnx_fp16.samples.readers import npz
from tests.evaluation.models import FP32, classifier, labelled
from tests.kit import command, matrix, parse, save

DATA, _ = labelled()
X, LABELS = DATA["x"], DATA["labels"]
HALVES = (slice(21), slice(21, None))


def accuracy(data, model=None):
    result = evaluate(model or classifier(), data, FP32)
    assert result.rows == 50
    return result.metrics["accuracy"]["fp32"]


@pytest.mark.parametrize(
    "data",
    [
        (X, LABELS),
        ({"x": X[part], "labels": LABELS[part]} for part in HALVES),
        [({"x": X[part]}, LABELS[part]) for part in HALVES],
        [[X[part], LABELS[part]] for part in HALVES],
        zip(X, LABELS, strict=True),
        [{"x": x.tolist(), "Label": int(label), "id": "a"} for x, label in zip(X, LABELS, strict=True)],
    ],
    ids=["arrays", "feeds", "pairs", "loader", "rows", "records"],
)
def test_python_data_takes_the_usual_forms(data):
    assert accuracy(data) == 0.8


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_a_big_archive_is_read_a_batch_at_a_time(tmp_path, monkeypatch, write):
    write(tmp_path / "data.npz", **DATA)
    monkeypatch.setattr(npz, "_STREAMED_BYTES", 0)
    monkeypatch.setattr(npz, "read_npz", None)
    assert accuracy(tmp_path / "data.npz") == 0.8


def test_a_folder_of_archives_is_one_data_set(tmp_path):
    for number, part in enumerate(HALVES):
        np.savez(tmp_path / f"{number}.npz", x=X[part], labels=LABELS[part])
    assert accuracy(tmp_path) == 0.8


@pytest.mark.parametrize("rows", [1, 8])
def test_a_fixed_batch_size_is_met_without_counting_a_row_twice(rows):
    assert accuracy(DATA, classifier(rows)) == 0.8


def test_an_input_without_rows_goes_whole_into_each_batch():
    model = parse(
        "(float[N,16] x, float[5] gain) => (float[N,5] y) { z = MatMul(x, w) y = Mul(z, gain) }", w=matrix(16, 5)
    )
    assert accuracy(DATA | {"gain": np.full(5, 2)}, model) == 0.8


def test_another_programs_config_beside_the_model_does_no_harm(tmp_path):
    (tmp_path / "config.json").write_text("// not JSON")
    assert accuracy(DATA, save(classifier(), tmp_path / "model.onnx")) == 0.8


def test_an_iterable_is_streamed_with_progress():
    read, shown = [], []

    def batches():
        for row in range(50):
            read.append(row)
            yield {"x": X[row : row + 1], "labels": LABELS[row : row + 1]}

    with progress.listening(lambda activity, done, total: shown.append((done, len(read)))):
        accuracy(batches())
    assert max(done for done, _ in shown) == 49
    assert max(ahead - done for done, ahead in shown) <= 5


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "no rows"),
        ({"x": X[:0], "labels": LABELS[:0]}, "no rows"),
        ({"xs": X, "labels": LABELS}, "Did you mean 'x'"),
        ([DATA, {"x": X}], r"item 1\[0\]: has no labels"),
        ([3], "item 0 of the data"),
        (["a text"], "need a tokenizer"),
        ("absent.npz", "no such file"),
        (None, "a path or an iterable"),
    ],
)
def test_bad_data_is_named(data, message):
    with pytest.raises(InputError, match=message):
        evaluate(classifier(), data, FP32)


def test_feeds_need_no_export_extra(tmp_path):
    np.savez(tmp_path / "data.npz", **DATA)
    for module in ("torch", "transformers", "PIL", "sklearn", "scipy"):  # `python -m` looks here first.
        (tmp_path / f"{module}.py").write_text("raise ImportError")
    done = command("evaluate", save(classifier(), tmp_path / "model.onnx"), "--data", "data.npz", cwd=tmp_path)
    assert (done.returncode, done.stdout.count("0.8000")) == (0, 2), done.stderr
