"""A graph cannot tell where a prompt ends."""

import json

import onnx
import pytest

from onnx_fp16 import optimize
from tests.export import tiny_models


def test_a_model_that_leaves_prompts_out_of_its_pooling_gets_no_sentence_embedding(tmp_path):
    source = tiny_models.sentence_model(tmp_path / "model")
    pooling = source / "1_Pooling/config.json"
    pooling.write_text(json.dumps(json.loads(pooling.read_text()) | {"include_prompt": False}))

    with pytest.warns(match="no sentence_embedding"):
        optimize(source, tmp_path / "out")

    assert [each.name for each in onnx.load(tmp_path / "out/onnx/model_fp16.onnx").graph.output] == [
        "last_hidden_state"
    ]
