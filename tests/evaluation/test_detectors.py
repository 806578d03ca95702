import json
from xml.etree import ElementTree

import numpy as np
import pytest

from onnx_fp16 import InputError, OptimizationConfig, VerificationError, evaluate, optimize
from onnx_fp16.evaluation.boxes.objects import suppressed
from tests.evaluation.detectors import LAYOUTS, SIDE, detector, photographs
from tests.kit import matrix, normal, parse, save


@pytest.fixture
def photos(tmp_path):
    return photographs(tmp_path / "photos")


def half(model, path):
    optimize(model, path, OptimizationConfig(verify=False))
    return path


@pytest.mark.parametrize("has_metadata", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_finds_the_labelled_objects(photos, layout, has_metadata):
    pytest.importorskip("pycocotools", reason="needs the detection extra")
    config = OptimizationConfig(preprocess=None if has_metadata else "yolo", probes=False)
    scores = evaluate(detector(layout, has_metadata=has_metadata), photos, config).metrics
    assert [scores[name]["fp16"] for name in ("map", "box_agreement", "box_iou")] == pytest.approx([1, 1, 1])


def test_labels_in_a_folder_of_their_own_and_as_outlines(tmp_path):
    pytest.importorskip("pycocotools", reason="needs the detection extra")
    images = photographs(tmp_path / "images" / "val", 2)
    (tmp_path / "labels").mkdir()
    for file in images.glob("*.txt"):
        file.unlink()
    (labels := tmp_path / "labels" / "val").mkdir()
    (labels / "0.txt").write_text("\ufeff0 0 0 0.25 0 0.25 0.5 0 0.5\n\n", "utf-8")
    (labels / "1.txt").write_text("1 0.9 0.9 0.1 0.1")  # Nothing is there.
    only_fp32 = OptimizationConfig(fp16=False)
    assert evaluate(detector(), images, only_fp32).metrics["map"]["fp32"] == pytest.approx(0.5)
    (labels / "1.txt").write_text("1 48 16 32 32")
    with pytest.raises(InputError, match="1.txt, line 1: expected"):
        evaluate(detector(), images, only_fp32)


def test_a_detector_that_finds_nothing_fails_and_its_reports_say_where(cli, tmp_path, photos):
    for labels in photos.glob("*.txt"):
        labels.unlink()
    blind, source = half(detector(gain=0.0), tmp_path / "blind.onnx"), save(detector(), tmp_path / "yolo.onnx")
    reports = [word for kind in ("json", "html", "md", "xml") for word in ("--report", tmp_path / f"r.{kind}")]
    status, summary, _ = cli("evaluate", blind, "--reference", source, "--data", photos, "--max-drop", "0.01", *reports)
    assert (status, "0.png: 1 red -> nothing" in summary) == (1, True)
    assert json.loads((tmp_path / "r.json").read_text())["worst_image"] == "0.png"
    assert (tmp_path / "r.html").read_text().count("data:image/png;base64,") == 2
    assert "| box_agreement | 1.0000 | 0.0000 | -1.0000 |" in (tmp_path / "r.md").read_text()
    assert ElementTree.parse(tmp_path / "r.xml").getroot().get("failures") == "1"


def test_feeds_are_scored_as_boxes_too_and_no_other_metric_is_taken(tmp_path):
    data = {"images": np.zeros((2, 3, SIDE, SIDE), np.float32)}
    data["images"][:, 0, :16, :16] = 1
    source, blind = detector(has_metadata=False), half(detector(gain=0.0, has_metadata=False), tmp_path / "blind.onnx")
    with pytest.raises(VerificationError, match="box_agreement is worse"):
        evaluate(blind, data, reference=source, max_drop=0.01)
    with pytest.raises(InputError, match="holds a detector's boxes"):
        evaluate(blind, data, reference=source, metrics="cosine")


def test_features_by_token_are_no_boxes():
    model = parse("(float[N,9,48] x) => (float[N,9,48] y) { y = MatMul(x, w) }", w=matrix())
    data = {"x": normal(3, 9, 48)}
    assert "cosine" in evaluate(model, data).metrics
    with pytest.raises(InputError, match="hold no boxes"):
        evaluate(model, data, metrics="box_agreement")


def test_a_box_is_suppressed_only_by_a_better_one_of_its_class():
    boxes = np.float32([[0, 0, 10, 10], [0, 0, 10, 9], [0, 0, 10, 5]])
    found = suppressed(boxes, np.float32([[0.8, 0], [0.9, 0.6], [0.7, 0]]))
    assert (found.boxes[:, 3].tolist(), found.classes.tolist()) == ([9, 5, 9], [0, 0, 1])


def test_two_candidates_are_compared_with_each_other(tmp_path, photos):
    first, second = half(detector(), tmp_path / "a.onnx"), half(detector(gain=0.9), tmp_path / "b.onnx")
    result = evaluate(second, photos, reference=first, metrics="box_agreement", max_drop=0)
    assert (result.verdict, result.reference_is_fp16, "reference" in str(result)) == ("passed", True, True)
