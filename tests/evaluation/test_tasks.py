"""Each field's own metric, on models so small that the right figure can be worked out by hand."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from onnx_fp16 import InputError, OptimizationConfig, evaluate, optimize
from onnx_fp16.evaluation.tasks.detection import Objects, matched_overlaps
from tests.evaluation.models import SIMULATED, ctc_folder
from tests.export import tiny_models
from tests.export.tiny_models import torch, transformers
from tests.kit import parse, save

soundfile = pytest.importorskip("soundfile", reason=tiny_models.NEEDS_EXTRA)

BROKEN = OptimizationConfig(provider="simulated", verify=False, op_allow_list=["Mul", "Div"], optimization_level=0)


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()
    Path("data").mkdir()


def figures(result, precision="fp32"):
    return {name: scores[precision] for name, scores in result.metrics.items()}


def test_a_ctc_model_is_decoded_and_its_error_rates_are_counted():
    ctc_folder(Path("model"))
    for name, tokens in {"one.wav": [2, 2, 3, 1, 3, 0, 3], "two.wav": [2, 1, 2]}.items():
        soundfile.write(f"data/{name}", np.repeat(tokens, 800) / 10, 16000)
    Path("data/Metadata.csv").write_text("File_Name;Transcription\none.wav;AB, bb.\n\ntwo.wav;a b\n", "utf-8-sig")

    result = evaluate("model", "data", SIMULATED)

    assert figures(result) == figures(result, "fp16") == {"wer": 1 / 4, "cer": 1 / 8}
    Path("data/two.wav").unlink()
    with pytest.raises(InputError, match=r"no file 'two\.wav'"):
        evaluate("model", "data", SIMULATED)


def test_a_clip_that_is_longer_than_the_model_hears_is_transcribed_in_equal_parts(monkeypatch):
    ctc_folder(Path("model"))
    monkeypatch.setattr("onnx_fp16.samples.preprocessing.Preprocessor.audio_window", 3200)
    soundfile.write("data/long.wav", np.repeat([2, 0, 3, 3, 0, 2], 800) / 10, 16000)
    Path("data/metadata.csv").write_text("file_name,transcription\nlong.wav,ab ba\n")
    result = evaluate("model", "data", SIMULATED)
    assert figures(result) == {"wer": 0, "cer": 0} and any("in parts" in note for note in result.notes)


def test_generated_text_is_that_of_transformers_from_a_folder_of_two_graphs():
    widths = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_heads": 2, "num_layers": 1, "num_decoder_layers": 1}
    settings = tiny_models.TOKENS | widths | {"decoder_start_token_id": 0}
    source, prompts = tiny_models.save(Path("source"), "T5ForConditionalGeneration", **settings), ["a cat", "two dogs"]
    model = transformers.T5ForConditionalGeneration.from_pretrained(source)
    with torch.no_grad():  # With its usual small weights a random model says one token again and again.
        for weight in model.decoder.block.parameters():
            weight *= 4 if weight.ndim > 1 else 1
        model.shared.weight /= 8
    model.save_pretrained(source)
    tokenizer = tiny_models.tokenizer()
    said = [model.generate(torch.tensor([tokenizer.encode(text)]), max_new_tokens=32)[0] for text in prompts]
    labels = [tokenizer.decode(said[0], skip_special_tokens=True).strip(), "something else"]
    assert len(set(labels[0].split())) > 1
    Path("rows.jsonl").write_text(
        "\n".join(json.dumps({"text": t, "label": x}) for t, x in zip(prompts, labels, strict=True))
    )
    optimize(source, "exported", OptimizationConfig(fp16=False, verify=False))

    result = evaluate("exported", "rows.jsonl", SIMULATED)

    assert figures(result) == {"exact_match": 0.5, "token_agreement": 1}
    assert figures(result, "fp16")["token_agreement"] > 0.5


def picture_model(body, outputs, processor="SegformerImageProcessor", **stored):
    settings = {"image_processor_type": processor, "do_resize": False, "do_normalize": False, "do_pad": False}
    Path("model/preprocessor_config.json").write_text(json.dumps(settings))
    Path("model/config.json").write_text(json.dumps({"id2label": {"0": "red", "1": "green", "2": "blue"}}))
    text = f"(float[N,3,8,8] pixel_values) => ({outputs}) {{ seen = Conv(pixel_values, w) {body} }}"
    save(parse(text, w=np.eye(3, dtype=np.float32)[..., None, None], **stored), "model/model.onnx")
    classes = np.repeat([[0] * 4 + [1] * 4], 8, axis=0)
    Image.fromarray((np.eye(3)[classes] * 204).astype(np.uint8)).save("data/flag.png")
    return classes


def test_mean_iou_counts_each_class_over_the_labelled_pixels():
    label = picture_model("logits = Identity(seen)", "float[N,3,8,8] logits")
    label[:, 4], label[:, 7] = 0, 255
    Image.fromarray(label.astype(np.uint8)).save("data/mask.png")
    Path("data/metadata.csv").write_text("file_name,mask\nflag.png,mask.png\n")
    result = evaluate("model", "data", SIMULATED)
    assert figures(result, "fp16") == pytest.approx({"miou": (4 / 5 + 2 / 3) / 2, "mask_agreement": 1})


def test_psnr_is_against_the_target_picture():
    picture_model("restored = Add(seen, tenth)", "float[N,3,8,8] restored", tenth=0.1)
    Path("data/metadata.csv").write_text("file_name,target\nflag.png,flag.png\n")
    assert figures(evaluate("model", "data", SIMULATED), "fp16") == pytest.approx({"psnr": 20}, abs=0.05)


def test_a_detector_gets_map_from_coco_labels_and_a_lost_box_shows_as_a_changed_row():
    body = """level = ReduceMax<axes=[1,2], keepdims=0>(seen)  top = ReduceMax<axes=[1]>(level)  peak = Unsqueeze(top, last)
        up = Mul(peak, big)  square = Mul(up, up)  back = Div(square, up)  one = Div(back, up)
        logits = Mul(one, scores)  nothing = Mul(peak, zero)  pred_boxes = Add(nothing, boxes)"""
    stored = {"scores": [[9.0, 0, 0, 0], [0, 8.0, 0, 0]], "boxes": [[0.25, 0.5, 0.5, 1], [0.75, 0.5, 0.5, 1]]}
    outputs = "float[N,2,4] logits, float[N,2,4] pred_boxes"
    picture_model(body, outputs, "DetrImageProcessor", **stored, last=[-1], big=1000.0, zero=0.0)
    labels = {
        "images": [{"id": 7, "file_name": "flag.png"}],
        "categories": [{"id": 11, "name": "Red"}, {"id": 12, "name": "Green"}],
        "annotations": [
            {"image_id": 7, "category_id": 11, "bbox": [0, 0, 4, 8]},
            {"image_id": 7, "category_id": 12, "bbox": [0, 0, 2, 2]},
        ],
    }
    Path("data/labels.json").write_text(json.dumps(labels))

    sound = evaluate("model", "data", SIMULATED)
    assert figures(sound, "fp16") == pytest.approx({"map": 0.5, "box_agreement": 1, "box_iou": 1})
    broken = evaluate("model", "data", BROKEN)
    assert figures(broken, "fp16")["box_agreement"] == 0
    assert [(row["fp32"], row["fp16"]) for row in broken.changed] == [("1 green, 1 red", "nothing")]

    def with_categories(red, green):
        labels["categories"] = [{"id": red, "name": "rot"}, {"id": green, "name": "grün"}]
        labels["annotations"][0]["category_id"], labels["annotations"][1]["category_id"] = red, green
        Path("data/labels.json").write_text(json.dumps(labels))
        return evaluate("model", "data", SIMULATED)

    with pytest.raises(InputError, match="have other names"):
        with_categories(0, 1)
    Path("model/config.json").write_text(json.dumps({"id2label": {str(n): f"LABEL_{n}" for n in range(3)}}))
    assert figures(with_categories(0, 1))["map"] == pytest.approx(0.5)
    with pytest.raises(InputError, match="have the wrong classes"):
        with_categories(1, 2)


def test_coco_names_are_paths_so_that_two_folders_may_hold_the_same_name():
    """The model finds a box on the left of a dark picture, and on the right of a bright one."""
    body = """mean = ReduceMean<axes=[1,2,3], keepdims=0>(seen)  level = Reshape(mean, rows)
        nothing = Mul(level, zero)  logits = Add(nothing, scores)  shift = Mul(level, right)  pred_boxes = Add(shift, left)"""
    stored = {"rows": [-1, 1, 1], "scores": [9.0, 0, 0, 0], "right": [0.5, 0, 0, 0], "left": [0.25, 0.5, 0.5, 1]}
    picture_model(body, "float[N,1,4] logits, float[N,1,4] pred_boxes", "DetrImageProcessor", **stored, zero=0.0)
    for folder, colour in (("night", "black"), ("day", "white")):
        Path("data", folder).mkdir()
        Image.new("RGB", (8, 8), colour).save(f"data/{folder}/1.png")
    labels = {
        "images": [{"id": 0, "file_name": "night/1.png"}, {"id": 1, "file_name": "day/1.png"}],
        "categories": [{"id": 1, "name": "red"}],
        "annotations": [{"image_id": at, "category_id": 1, "bbox": [4 * at, 0, 4, 8]} for at in range(2)],
    }
    Path("data/labels.json").write_text(json.dumps(labels))
    assert figures(evaluate("model", "data", SIMULATED))["map"] == pytest.approx(1)


def test_boxes_match_only_within_their_class():
    boxes = np.array([[0, 0, 10, 10], [20, 0, 30, 10]])
    first, second = (
        Objects(boxes, np.array([1, 2]), np.ones(2)),
        Objects(boxes - np.array([0, 0, 0, 2]), np.ones(2), np.ones(2)),
    )
    assert matched_overlaps(first, second) == [0.8]


@pytest.mark.parametrize("data", ["pairs.csv", "data"])
def test_documents_are_ranked_for_each_query(data):
    """The model counts letters, so a query finds the document with its letter first."""
    tiny_models.tokenizer().save_pretrained("model")
    table = np.eye(len(tiny_models.VOCABULARY), dtype=np.float32)
    table[:4] = 0
    text = "(int64[N,T] input_ids, int64[N,T] attention_mask) => (float[N,T,?] last_hidden_state) { last_hidden_state = Gather(table, input_ids) }"
    save(parse(text, table=table), "model/model.onnx")
    rows = ["query,document,relevance", "a,a a b,1", "a,c c c,0", "c,c d,1"]
    Path("pairs.csv").write_text("\n".join(rows))
    for name, texts in {"queries": ["a", "c"], "corpus": ["a a b", "c c c", "c d"]}.items():  # BEIR's layout.
        lines = (json.dumps({"_id": str(at), "text": text}) for at, text in enumerate(texts))
        Path(f"data/{name}.jsonl").write_text("\n".join(lines))
    Path("data/qrels").mkdir()
    Path("data/qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\n0\t0\t1\n0\t1\t0\n1\t2\t1\n")

    result = evaluate("model", data, SIMULATED, metrics=["ndcg@10", "recall@1"])

    assert figures(result, "fp16") == pytest.approx({"ndcg@10": (1 + 1 / np.log2(3)) / 2, "recall@1": 0.5})
