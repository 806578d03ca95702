"""Sentence-transformers models, and the folder that they convert to."""

import json
import shutil

import onnx
import pytest

from onnx_fp16 import InputError, OptimizationConfig, optimize
from tests.export import tiny_models
from tests.export.helpers import FLOAT16, contents, cosines, run, types

SentenceTransformer = pytest.importorskip("sentence_transformers", reason=tiny_models.NEEDS_EXTRA).SentenceTransformer
TEXTS = ["a cat", "two dogs ran far from home", "no", "yes, 42", "x"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny_models.sentence_model(tmp_path_factory.mktemp("sentence") / "source")


@pytest.fixture(scope="module")
def out(source):
    assert optimize(source, source.with_name("out"), OptimizationConfig(output_dtype="float16")).verdict == "passed"
    return source.with_name("out")


def test_the_embedding_is_pooled_projected_and_normalised_as_in_encode(source, out):
    outputs = run(out / "onnx/model_fp16.onnx", tiny_models.tokenizer()(TEXTS, padding=True))

    expected = SentenceTransformer(str(source)).encode(TEXTS)
    assert list(outputs) == ["last_hidden_state", "sentence_embedding"]
    assert cosines(outputs["sentence_embedding"], expected).min() > 0.9999
    assert abs(outputs["sentence_embedding"] - expected).max() < 5e-3


def test_float16_embeddings_are_never_cast_back(out):
    graph = onnx.load(out / "onnx/model_fp16.onnx").graph

    assert types(graph.output) == {"last_hidden_state": FLOAT16, "sentence_embedding": FLOAT16}


def test_the_folder_holds_the_sources_files_without_the_backbones_weights(source, out):
    before, after = contents(source), contents(out)

    assert after.pop("onnx/model.onnx") == after.pop("onnx/model_fp16.onnx")
    assert json.loads(after.pop("config.json")) == json.loads(before.pop("config.json")) | {
        "transformers.js_config": {
            "dtype": "fp16",
            "kv_cache_dtype": "float16",
            "use_external_data_format": False,
        }
    }
    del before["model.safetensors"]
    assert "2_Dense/model.safetensors" in before
    assert after == before


def test_a_pickled_dense_layer_is_refused(source, tmp_path):
    copy = shutil.copytree(source, tmp_path / "source")
    (copy / "2_Dense/model.safetensors").rename(copy / "2_Dense/pytorch_model.bin")

    with pytest.raises(InputError, match=r"2_Dense.*a pickle"):
        optimize(copy, tmp_path / "out")
