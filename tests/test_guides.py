"""Each guide's commands run, in their order. A Hugging Face id is a folder here, with a tiny model of that kind."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from onnx_fp16 import OptimizationConfig, optimize
from tests.export import tiny_models
from tests.kit import dense, matrix, normal, parse, save
from tests.test_docs import ROOT, blocks

TEXTS = "a cat sat\nthe dog ran home quickly\nok\n"


def own_files():
    model, feed = dense()
    Path("samples").mkdir()
    np.savez("samples/0.npz", **feed)
    optimize(save(model, "model.onnx"), "model.fp16.onnx", OptimizationConfig(verify=False))


def embedding_model(folder):
    tiny_models.tokenizer().save_pretrained(folder)
    text = """(int64[N,T] input_ids, int64[N,T] attention_mask) => (float[N,T,48] last_hidden_state) {
        rows = Gather(table, input_ids)  last_hidden_state = MatMul(rows, w)
    }"""
    save(parse(text, table=normal(len(tiny_models.VOCABULARY), 48), w=matrix()), folder / "model.onnx")
    Path("texts.txt").write_text(TEXTS)
    Path("pairs.csv").write_text("query,document,relevance\ncat,a cat sat,1\ncat,dog,0\n")


def language_model(folder):
    optimize(tiny_models.llama(Path("checkpoint")), folder, OptimizationConfig(fp16=False, verify=False))
    Path("prompts.txt").write_text(TEXTS)


def detector(folder):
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


STAND_INS = {
    "intfloat/e5-small-v2": embedding_model,
    "HuggingFaceTB/SmolLM2-135M-Instruct": language_model,
    "facebook/detr-resnet-50": detector,
}


@pytest.mark.parametrize("guide", sorted((ROOT / "docs/guides").glob("*.md")), ids=lambda guide: guide.stem)
def test_the_commands_of_a_guide_run(guide, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = "".join(blocks(guide, "sh")).replace("\\\n", "")
    own_files()
    for name, make in STAND_INS.items():
        if name in script:
            make(Path(name))
    commands = [shlex.split(line) for line in script.splitlines()]
    assert len(commands) > 1
    for program, *arguments in commands:
        status, summary, errors = cli(*arguments)
        assert (program, status) == ("onnx-fp16", 0), summary + errors
