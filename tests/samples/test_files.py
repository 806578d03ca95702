"""Text, image and sound files as samples."""

import numpy as np
import pytest

from onnx_fp16 import ConversionWarning, InputError, optimize
from onnx_fp16.samples.file_batches import file_batches
from onnx_fp16.samples.preprocessing import Preprocessor
from onnx_fp16.samples.readers.audio import read_audio
from onnx_fp16.samples.readers.tables import read_texts
from onnx_fp16.storage.fetch import open_folder
from tests.export import tiny_models

Image = pytest.importorskip("PIL.Image", reason=tiny_models.NEEDS_EXTRA)
soundfile = pytest.importorskip("soundfile", reason=tiny_models.NEEDS_EXTRA)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "café\ntwo words"),
        ("a.TXT", "\ufeffcafé\r\n\r\n two words \r\n\r\n"),
        ("a.txt", "café\rtwo words\r"),
        ("a.jsonl", '"café"\n\n{"text": "two words", "label": 1}\n{"text": ""}\n{"text": null}'),
        ("a.JSONL", '\ufeff{"Text": "café"}\r\n{"sentence": "two words"}\r\n'),
    ],
)
def test_texts_read_the_same_however_they_were_saved(name, content, tmp_path):
    (tmp_path / name).write_bytes(content.encode())

    assert read_texts(tmp_path / name) == ["café", "two words"]


def test_a_record_with_two_texts_is_a_pair(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"context": "In Lima.", "question": "Where?"}')

    assert read_texts(tmp_path / "a.jsonl") == [("Where?", "In Lima.")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "text".encode("utf-16"), "Save it as UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "Save it as UTF-8"),
        ("a.txt", b"\n \n", "holds no text"),
        ("a.jsonl", b'"fine"\n{broken', "line 2 is not JSON"),
        ("a.jsonl", b'{"remark": "good"}', "line 1 has no text"),
    ],
)
def test_unreadable_texts_are_explained(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)

    with pytest.raises(InputError, match=message):
        read_texts(tmp_path / name)


def test_every_text_of_a_long_file_is_used_and_the_longest_is_cut_to_the_limit(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(["ab"] * 101 + ["long " * 99] + ["cd"] * 200))
    preprocessor = Preprocessor(tiny_models.bert(tmp_path / "model"))

    batches = file_batches([tmp_path / "a.txt"], preprocessor, "text", generates=False)

    assert sum(len(batch["input_ids"]) for batch in batches) == 302
    assert max(batch["input_ids"].shape[1] for batch in batches) == 120
    assert batches[-1].origin.name == f"texts 301 to 302 of {tmp_path / 'a.txt'}"


def test_sound_is_mixed_to_mono_and_resampled(tmp_path):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    soundfile.write(tmp_path / "a.wav", np.stack([tone(44100) * 0.8, tone(44100) * 0.2], axis=1), 44100)

    np.testing.assert_allclose(read_audio(tmp_path / "a.wav", 16000)[99:-99], tone(16000)[99:-99] / 2, atol=2e-3)


def test_a_folder_of_images_in_any_mode_is_what_the_model_is_verified_on(tmp_path):
    (tmp_path / "images").mkdir()
    for name, mode in (("a.PNG", "RGBA"), ("b.jpg", "L"), ("c.gif", "P")):
        Image.radial_gradient("L").convert(mode).save(tmp_path / "images" / name)
    (tmp_path / "images/Thumbs.db").touch()

    report = optimize(tiny_models.vit(tmp_path / "model"), tmp_path / "out", samples=[tmp_path / "images"])

    (graph,) = report.graphs.values()
    assert (graph.verdict, graph.samples, graph.sample_count) == ("passed", "given", 3)


@pytest.mark.parametrize(
    ("make", "modality", "name", "message"),
    [
        (tiny_models.vit, "image", "a.png", "could not be read as an image"),
        (tiny_models.wav2vec2, "audio", "a.wav", "could not be read as audio"),
        (tiny_models.bert, "text", "a.wav", "no sample for a model that takes text"),
    ],
)
def test_a_file_that_the_model_cannot_take_is_explained(make, modality, name, message, tmp_path):
    (tmp_path / name).write_text("not what its name says")

    with pytest.raises(InputError, match=message):
        list(file_batches([tmp_path / name], Preprocessor(make(tmp_path / "model")), modality, generates=False))


def test_a_reranker_that_gets_single_texts_says_so(tmp_path):
    settings = {**tiny_models.TOKENS, **tiny_models.WIDTHS, "num_labels": 1}
    source = tiny_models.save(tmp_path / "source", "BertForSequenceClassification", **settings)
    (tmp_path / "texts.txt").write_text("one text\nanother text")
    with pytest.warns(ConversionWarning, match="has single texts"):
        file_batches([tmp_path / "texts.txt"], Preprocessor(open_folder(str(source))), "text", generates=False)
