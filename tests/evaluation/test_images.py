import json
from dataclasses import replace

import numpy as np
import pytest

from onnx_fp16 import InputError, evaluate
from tests.evaluation.models import FP32
from tests.kit import parse, save

Image = pytest.importorskip("PIL.Image", reason="needs the export extra")
UNIT = replace(FP32, preprocess="unit")


def colour_model(folder, shape="N,3,4,4", axes=(2, 3), names=None):
    """Its three classes are the strongest channel."""
    folder.mkdir()
    if names:
        (folder / "config.json").write_text(json.dumps({"id2label": dict(enumerate(names))}))
    text = f"(float[{shape}] image) => (float[N,3] y) {{ y = ReduceMean<axes={list(axes)}, keepdims=0>(image) }}"
    return save(parse(text), folder / "model.onnx")


def pictures(folder, names):
    """Of each colour two, and a red one among the blue."""
    for name, colours in zip(names, (["red"] * 2, ["lime"] * 2, ["blue", "blue", "red"]), strict=True):
        (folder / name).mkdir(parents=True)
        (folder / name / "._0.png").write_text("what macOS leaves")
        for number, colour in enumerate(colours):
            Image.new("RGB", (6 + number, 9), colour).save(folder / name / f"{number}.PNG")
    return folder


@pytest.mark.parametrize("layout", [("N,3,4,4", (2, 3)), ("N,4,4,3", (1, 2)), ("N,3,H,W", (2, 3))])
def test_folders_are_matched_with_class_names(tmp_path, layout):
    model = colour_model(tmp_path / "model", *layout, names=["red", "leaf green, lime", "blue"])
    result = evaluate(model, pictures(tmp_path / "data", ["Red", "leaf_green", "blue"]), UNIT)
    assert result.metrics["accuracy"]["fp32"] == 6 / 7


def test_the_scale_of_the_pixels_is_never_guessed(tmp_path):
    with pytest.raises(InputError, match="--preprocess"):
        evaluate(colour_model(tmp_path / "model"), pictures(tmp_path / "data", "abc"), FP32)
    (tmp_path / "data" / "c" / "2.PNG").unlink()  # The one that is wrong. All others confirm the scale from 0 to 1.
    assert evaluate(tmp_path / "model" / "model.onnx", tmp_path / "data", FP32).metrics["accuracy"]["fp32"] == 1


def test_without_names_folders_count_alphabetically_and_it_is_said(tmp_path):
    result = evaluate(colour_model(tmp_path / "model"), pictures(tmp_path / "data", "abc"), UNIT)
    assert result.metrics["accuracy"]["fp32"] == 6 / 7
    assert "alphabetical" in result.warnings[-1]


def test_the_models_own_preprocessor_is_used(tmp_path):
    transformers = pytest.importorskip("transformers")
    model, size = colour_model(tmp_path / "model"), {"height": 4, "width": 4}
    transformers.ViTImageProcessorPil(size=size, image_mean=[0.5] * 3, image_std=[0.1] * 3).save_pretrained(
        model.parent
    )
    result = evaluate(model, pictures(tmp_path / "data", "012"), FP32, metrics={"least": lambda y, _: np.min(y)})
    assert (result.metrics["least"]["fp32"], result.warnings) == (pytest.approx(-5), [])


def test_a_broken_image_is_named(tmp_path):
    data = pictures(tmp_path / "data", "012")
    (data / "1" / "cut.jpg").write_bytes(b"\xff\xd8")
    with pytest.raises(InputError, match=r"cut\.jpg"):
        evaluate(colour_model(tmp_path / "model"), data, UNIT)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_sixteen_bit_images_are_scaled_as_their_eight_bit_copies_are(tmp_path, suffix):
    text = (
        "(float[N,1,4,4] x) => (float[N,2] logits) { m = GlobalAveragePool(x) f = Flatten(m) logits = Gemm(f, w, b) }"
    )
    model = save(parse(text, w=[[-4.0, 4.0]], b=[2.0, -2.0]), tmp_path / "model.onnx")
    for name, level in (("dark", 0.45), ("light", 0.55)):
        (tmp_path / "data" / name).mkdir(parents=True)
        Image.fromarray(np.full((4, 4), level * 65535).astype(np.uint16)).save(tmp_path / "data" / name / f"a.{suffix}")
    assert evaluate(model, tmp_path / "data", UNIT).metrics["accuracy"]["fp32"] == 1

    Image.fromarray(np.ones((4, 4), np.float32)).save(tmp_path / "data" / "dark" / "depth.tif")
    with pytest.raises(InputError, match=r"depth\.tif"):
        evaluate(model, tmp_path / "data", UNIT)
