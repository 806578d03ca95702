"""The user's own files as the inputs of a plain graph."""

import json

import numpy as np
import pytest
from PIL import Image

from onnx_fp16 import InputError, OptimizationConfig, evaluate, optimize
from onnx_fp16.graph.flow import Flow
from onnx_fp16.samples.given import read_samples
from onnx_fp16.samples.recipes import Recipes
from onnx_fp16.storage.reader import Loaded
from tests.evaluation.detectors import detector, photographs
from tests.kit import dense, normal, parse, save

TABLE = parse("(float[N,3] x) => (float[N,3] y) { y = Relu(x) }")
ROWS = [[1.5, -2, 3], [4, 5e-3, 6]]


def feeds(model, source, **settings):
    recipes = Recipes.of_file(Loaded(model, "m", 0), lambda: Flow(model), OptimizationConfig(**settings))
    return [given.feed for given in read_samples(source, model, recipes)]


def takes(declaration):
    return parse(f"({declaration} x) => (float[] y) {{ y = Cast<to=1>(x) }}")


@pytest.fixture
def photo(tmp_path):
    Image.new("RGB", (80, 40), (255, 51, 0)).save(tmp_path / "photo.PNG")
    return tmp_path / "photo.PNG"


def test_a_letterbox_follows_the_graphs_metadata(photo):
    (feed,) = feeds(detector(), photo)
    assert feed["images"].shape == (1, 3, 64, 64)
    np.testing.assert_allclose(
        feed["images"][0, :, [15, 16, 47, 48], 0], [[114 / 255] * 3, [1, 0.2, 0], [1, 0.2, 0], [114 / 255] * 3]
    )


@pytest.mark.parametrize(
    ("declared", "how", "shape", "red"),
    [
        ("float[N,3,H,W]", "imagenet", (1, 3, 224, 224), (1 - 0.485) / 0.229),
        ("float[2,32,16,3]", "Unit", (2, 32, 16, 3), 1),
        ("float[N,3,H,W]", "unit", (1, 3, 40, 80), 1),
        ("float[N,3,20,W]", "unit", (1, 3, 20, 40), 1),
        ("float[3,8,8]", "unit", (3, 8, 8), 1),
        ("uint8[1,H,W,3]", None, (1, 40, 80, 3), 255),
    ],
)
def test_each_recipe_for_images(photo, declared, how, shape, red):
    (feed,) = feeds(takes(declared), photo, preprocess=how)
    assert (feed["x"].shape, feed["x"].flat[0]) == (shape, pytest.approx(red))


def test_a_scale_is_never_guessed(photo, tmp_path):
    with pytest.raises(InputError, match="imagenet .* yolo .* unit .* FILE.py:NAME"):
        feeds(takes("float[N,3,H,W]"), photo)
    with pytest.raises(InputError, match="Nothing says"):
        evaluate(takes("float[N,3,H,W]"), tmp_path)


def test_a_folder_of_photographs_converts_and_the_report_says_how(convert, tmp_path):
    _, report = convert(detector(), photographs(tmp_path / "photos"))
    assert (report.rows, "letterboxed to 64×64" in report.notes[0], "Ultralytics" in report.notes[0]) == (4, True, True)


def test_the_users_function_reads_any_file_but_no_config_file_may_name_it(cli, tmp_path):
    (tmp_path / "own.py").write_text(
        "import numpy\ndef read(path): return {'x': numpy.full((1, 48), len(path.read_text()))}"
    )
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "a.bin").write_text("12345")
    how, model = f"{tmp_path / 'own.py'}:read", dense()[0]
    assert feeds(model, tmp_path / "data", preprocess=how)[0]["x"][0, 0] == 5
    assert feeds(model, tmp_path / "data", preprocess=lambda path: {"x": np.ones((1, 48))})[0]["x"][0, 0] == 1
    assert (
        cli("benchmark", save(model, tmp_path / "m.onnx"), "--samples", tmp_path / "data", "--preprocess", how)[0] == 0
    )
    (tmp_path / "c.json").write_text(json.dumps({"preprocess": how}))
    with pytest.raises(InputError, match="would run code"):
        OptimizationConfig.from_file(tmp_path / "c.json")
    assert OptimizationConfig.from_file(tmp_path / "c.json", preprocess=how).preprocess == how


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2,3\n4,5e-3,6\n",
        "\ufeffa,b,c\r\n1.5, -2, 3\r\n\r\n,,\r\n4,5E-3,6",
        "Sales of 2024;;\n\nA;B;C\n1,5;-2;3\n4;0,005;6\n;;\n",
        "2024\na\tb\tc\tLabel\n1.5\t-2\t3\tyes\n4\t.005\t6\tno\n",
        ",a,b,c\n0,1.5,-2,3\n1,4,0.005,6\n",
        "0,1,2\n1.5,-2,3\n4,0.005,6\n",
        '"1.5"|"-2"|"3"|\n"4"|"0.005"|"6"|\n',
        "1.5  -2 3\n4 0.005 6\n",
    ],
)
def test_a_table_as_people_save_it(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text.encode())
    np.testing.assert_array_equal(feeds(TABLE, tmp_path / "t.csv")[0]["x"], np.float32(ROWS))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,3,4\n5,6,7,8\n", "has 4 columns, and 'x' takes 3"),
        ("a,b,c\n1,2,3\n4,,6\n", "line 3: column 'b' is empty"),
        ("a,b,c\n1,2,3\nTotal,2,3\n", "line 3: column 'a' holds 'Total'"),
        ("a,b,c\n1,x,y\n4,5,6\n7,8,9\n", "line 2: column 'b' holds 'x'"),
        ('1,2,3\n"1,500",2,3\n', "decimals or thousands"),
        ("a,b,c\n", "no row of numbers"),
    ],
)
def test_a_table_that_is_ambiguous_names_the_cause(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        feeds(TABLE, tmp_path / "t.csv")


def test_a_column_for_each_input(tmp_path):
    model = parse("(float[N,1] age, string[N,1] city) => (float[N,1] y) { y = Relu(age) }")
    (tmp_path / "t.csv").write_text("People\nCity,other,Age\nRome,x,30\nOslo,y,41\n")
    (feed,) = feeds(model, tmp_path / "t.csv")
    assert (feed["age"].tolist(), feed["city"].tolist()) == ([[30], [41]], [["Rome"], ["Oslo"]])


def test_texts_for_a_graph_that_takes_strings(tmp_path):
    (tmp_path / "t.txt").write_text("a cat\n\nthe dog\n")
    assert feeds(takes("string[N,1]"), tmp_path / "t.txt")[0]["x"].tolist() == [["a cat"], ["the dog"]]


def test_texts_through_a_named_tokenizer(tmp_path):
    pytest.importorskip("transformers", reason="needs the export extra")
    from tests.examples import encoder

    (tmp_path / "t.txt").write_text("a cat sat\nok\n")
    with pytest.raises(InputError, match="Texts need a tokenizer"):
        feeds(encoder(), tmp_path / "t.txt")
    from tests.export import tiny_models

    tiny_models.tokenizer().save_pretrained(tmp_path / "words")
    (feed,) = feeds(encoder(), tmp_path / "t.txt", preprocess=tmp_path / "words")
    assert feed["attention_mask"].sum(axis=1)[0] > feed["attention_mask"].sum(axis=1)[1]


def test_a_sound_in_windows(tmp_path):
    soundfile = pytest.importorskip("soundfile", reason="needs the export extra")
    soundfile.write(tmp_path / "a.wav", np.full((250, 2), 0.5), 8000)
    model = parse("(float[1,100] audio, int64 sr) => (float[1,100] y) { y = Relu(audio) }")
    found = feeds(model, tmp_path, preprocess="unit")
    assert [(feed["audio"].mean(), feed["sr"]) for feed in found] == [(0.5, 8000)] * 2
    assert feeds(takes("int16[1,T]"), tmp_path)[0]["x"].max() == 2**14
    with pytest.raises(InputError, match="Nothing says"):
        feeds(model, tmp_path)


def test_arrays_and_their_labels(tmp_path):
    np.save(tmp_path / "many.npy", normal(100, 3))
    np.save(tmp_path / "one.npy", normal(3))
    np.savez(tmp_path / "labelled.npz", x=normal(5, 3), labels=np.arange(5))
    given = [
        tmp_path / "many.npy",
        tmp_path / "one.npy",
        tmp_path / "labelled.npz",
        [normal(2, 3), np.arange(2)],
        normal(7, 3),
    ]
    assert [len(feed["x"]) for feed in feeds(TABLE, given)] == [64, 36, 1, 5, 2, 7]


def test_a_file_named_after_the_graph_follows_it(tmp_path):
    (tmp_path / "voice.onnx.json").write_text('{"rate": 22050}')
    (tmp_path / "voice.onnx.bak").write_text("old")
    optimize(
        save(dense()[0], tmp_path / "voice.onnx"), tmp_path / "out" / "small.onnx", OptimizationConfig(verify=False)
    )
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["small.onnx", "small.onnx.json"]
    assert (tmp_path / "out" / "small.onnx.json").read_text() == '{"rate": 22050}'


@pytest.mark.parametrize("suffix", ["jpg", "webp", "bmp", "gif", "tiff"])
def test_each_format_of_image(tmp_path, suffix):
    Image.new("RGB", (8, 8), (255, 51, 0)).save(tmp_path / f"photo.{suffix}")
    (feed,) = feeds(takes("float[N,3,H,W]"), tmp_path, preprocess="unit")
    np.testing.assert_allclose(feed["x"].mean((0, 2, 3)), [1, 0.2, 0], atol=0.02)


def test_an_image_of_floats_is_refused(tmp_path):
    Image.fromarray(np.abs(normal(8, 8))).save(tmp_path / "depth.tiff")
    with pytest.raises(InputError, match=r"depth\.tiff"):
        feeds(takes("float[N,3,H,W]"), tmp_path, preprocess="unit")


@pytest.mark.parametrize("suffix", ["flac", "ogg", "mp3"])
def test_each_format_of_sound(tmp_path, suffix):
    soundfile = pytest.importorskip("soundfile", reason="needs the export extra")
    soundfile.write(tmp_path / f"tone.{suffix}", 0.5 * np.sin(np.arange(16000) / 8), 16000)
    (feed,) = feeds(takes("float[1,T]"), tmp_path, preprocess="unit")
    assert feed["x"].std() == pytest.approx(0.5 / np.sqrt(2), rel=0.1)


def test_a_long_sound_gives_a_model_of_fixed_length_eight_windows(tmp_path):
    soundfile = pytest.importorskip("soundfile", reason="needs the export extra")
    soundfile.write(tmp_path / "long.wav", normal(5000, scale=0.1), 8000)
    assert len(feeds(takes("float[1,100]"), tmp_path, preprocess="unit")) == 8
