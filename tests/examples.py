"""Runs the examples of a page of the manual, in the working directory.

Nothing is downloaded. Where an example names a Hugging Face id, a folder of that name holds a tiny model of its kind.
"""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from onnx_fp16 import OptimizationConfig, optimize
from tests.evaluation import detectors
from tests.evaluation.models import ctc_folder, text_folder
from tests.kit import dense, matrix, normal, parse, run, save

TEXTS = "a cat sat\nthe dog ran home quickly\nok\n"


def blocks(page, language):
    found = re.findall(rf"(<!-- not run -->\n)?```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    return [code for excused, code in found if not excused]


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("onnx-fp16 ")]


def run_python(page):
    own_files()
    namespace = {"__name__": "example"}
    for code in blocks(page, "python"):
        if "import torch" in code:
            pytest.importorskip("torch", reason="needs the export extra")
        for name in TINY_MODELS:
            if f'"{name}"' in code and name.endswith(".onnx") and not Path(name).exists():
                TINY_MODELS[name](Path(name))
        exec(compile(code, page.name, "exec"), namespace)
    for name, function in list(namespace.items()):
        if name.startswith("test_"):
            function()
    assert len(namespace) > 2


def run_commands(page, cli):
    """In their order, since a later one may read what an earlier one wrote."""
    own_files()
    for arguments in commands(page):
        for name in arguments:
            if name in TINY_MODELS and not Path(name).exists():
                TINY_MODELS[name](Path(name))
        status, summary, errors = cli(*arguments)
        assert status == 0, (arguments, summary + errors)


def own_files():
    model, feed = dense()
    Path("samples").mkdir()
    np.savez("samples/0.npz", **feed)
    np.savez("test.npz", **feed, labels=np.zeros(len(feed["x"]), np.int64))
    optimize(save(model, "model.onnx"), "model.fp16.onnx", OptimizationConfig(verify=False))


def encoder():
    text = """(int64[batch_size,sequence_length] input_ids, int64[batch_size,sequence_length] attention_mask)
        => (float[batch_size,sequence_length,48] last_hidden_state) {
        rows = Gather(table, input_ids)  last_hidden_state = MatMul(rows, w)
    }"""
    return parse(text, table=normal(128, 48), w=matrix())


def encoder_pair(path):
    optimize(save(encoder(), path), path.with_suffix(".fp16.onnx"), OptimizationConfig(verify=False))


def embedding_model(folder):
    from tests.export import tiny_models

    tiny_models.tokenizer().save_pretrained(folder)
    save(encoder(), folder / "model.onnx")
    Path("texts.txt").write_text(TEXTS)
    Path("pairs.csv").write_text("query,document,relevance\ncat,a cat sat,1\ncat,dog,0\n")


def classifier(folder):
    text_folder(folder)
    Path("reviews.txt").write_text("good film\nbad\n")
    Path("reviews.csv").write_text("text,label\ngood film,positive\nbad,negative\n")


def language_model(folder):
    from tests.export import tiny_models

    optimize(tiny_models.llama(Path("checkpoint")), folder, OptimizationConfig(fp16=False, verify=False))
    Path("prompts.txt").write_text(TEXTS)


def speech_model(folder):
    soundfile = pytest.importorskip("soundfile", reason="needs the export extra")
    ctc_folder(folder)
    Path("clips").mkdir()
    soundfile.write("clips/one.wav", np.repeat([0.2, 0.1, 0.3], 800), 16000)
    Path("clips/metadata.csv").write_text("file_name,transcription\none.wav,a b\n")


def detector(folder):
    pytest.importorskip("transformers", reason="needs the export extra")
    from PIL import Image

    folder.mkdir(parents=True)
    settings = {"image_processor_type": "DetrImageProcessor", "size": {"shortest_edge": 16, "longest_edge": 24}}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    text = """(float[N,3,H,W] pixel_values) => (float[N,2,4] logits, float[N,2,4] pred_boxes) {
        seen = Conv(pixel_values, w)  pooled = GlobalAveragePool(seen)  rows = Reshape(pooled, shape)
        logits = Add(rows, first_class)  pred_boxes = Sigmoid(rows)
    }"""
    model = parse(text, w=normal(8, 3, 1, 1), shape=[-1, 2, 4], first_class=[6.0, 0, 0, 0])
    save(model, folder / "model.onnx")
    Path("photos").mkdir()
    for seed, size in enumerate([(20, 30), (32, 32)]):
        Image.fromarray(np.random.default_rng(seed).integers(0, 255, (*size, 3), np.uint8)).save(f"photos/{seed}.png")


def yolo(path):
    pytest.importorskip("pycocotools", reason="needs the detection extra")
    save(detectors.detector(), path)
    detectors.photographs(Path("photos"))


def regressor(path):
    """The graph that skl2onnx gives for an MLPRegressor."""
    text = """(float[N,8] X) => (float[N,1] variable) {
        x = Cast<to=1>(X)  p = MatMul(x, w)  h = Add(p, b)  r = Relu(h)  q = MatMul(r, v)  y = Add(q, c)  variable = Reshape(y, shape)
    }"""
    model = parse(text, w=matrix(8, 32), b=normal(1, 32), v=matrix(32, 1), c=[[5.0]], shape=[-1, 1])
    features = normal(200, 8)
    rows = np.hstack([features, run(model, {"X": features})[0] + normal(200, 1, scale=0.1)])
    np.savetxt("rows.csv", rows, delimiter=",", header=",".join([*"abcdefgh", "target"]), comments="")
    save(model, path)


TINY_MODELS = {
    "yolo.onnx": yolo,
    "regressor.onnx": regressor,
    "bert.onnx": encoder_pair,
    "sentence-transformers/all-MiniLM-L6-v2": embedding_model,
    "intfloat/e5-small-v2": embedding_model,
    "./my-classifier": classifier,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": classifier,
    "HuggingFaceTB/SmolLM2-135M-Instruct": language_model,
    "openai/whisper-tiny": speech_model,
    "facebook/detr-resnet-50": detector,
}
