"""What is loaded from a checkpoint, and what is not."""

import json

import numpy as np
import pytest

from onnx_fp16 import InputError, OptimizationConfig, VerificationError, optimize
from onnx_fp16.samples.graph_file import GraphFile
from tests.export import tiny_models
from tests.kit import normal

OWN_CODE = """
import pathlib
from transformers import BertConfig, BertModel

pathlib.Path({marker!r}).touch()

class OwnConfig(BertConfig):
    model_type = "own"

class OwnModel(BertModel):
    config_class = OwnConfig

    def forward(self, input_ids, attention_mask, return_dict):
        hidden = self.embeddings.word_embeddings(input_ids)
        return {{"last_hidden_state": {result}}}
"""


def with_own_code(tmp_path, result):
    source = tiny_models.bert(tmp_path / "source")
    (source / "own.py").write_text(OWN_CODE.format(marker=str(tmp_path / "ran"), result=result))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}
    changes = {"model_type": "own", "architectures": ["OwnModel"], "auto_map": classes}
    (source / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | changes))
    return source


@pytest.fixture(autouse=True)
def own_module_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))


def test_a_models_own_code_runs_only_when_it_is_trusted(tmp_path):
    source = with_own_code(tmp_path, "hidden * 2")

    with pytest.raises(InputError, match="--trust-remote-code"):
        optimize(source, tmp_path / "out")
    assert not (tmp_path / "ran").exists()

    assert optimize(source, tmp_path / "out", OptimizationConfig(trust_remote_code=True)).verdict == "passed"
    assert (tmp_path / "ran").exists()


def test_an_export_that_is_wrong_at_another_size_fails_and_writes_nothing(tmp_path):
    source = with_own_code(tmp_path, "hidden * (2 if input_ids.shape[0] < 4 else 3)")

    with pytest.raises(VerificationError, match=r"onnx/model_fp16.onnx: The export differs from torch") as caught:
        optimize(source, tmp_path / "out", OptimizationConfig(trust_remote_code=True))

    assert caught.value.report.verdict == "failed"
    assert not (tmp_path / "out").exists()


def test_weights_that_were_cut_short_are_explained(tmp_path):
    weights = tiny_models.bert(tmp_path / "source") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])

    with pytest.raises(InputError, match=r"source could not be loaded.*Safetensor"):
        optimize(tmp_path / "source", tmp_path / "out")


def test_an_index_that_points_to_a_pickle_is_refused(tmp_path):
    source = tiny_models.bert(tmp_path / "source")
    (source / "model.safetensors").rename(source / "shard.bin")
    (source / "model.safetensors.index.json").write_text('{"weight_map": {"pooler.dense.bias": "shard.bin"}}')

    with pytest.raises(InputError, match=r"shard.bin, a pickle"):
        optimize(source, tmp_path / "out")


class BranchesOnItsSize(tiny_models.torch.nn.Module):
    def forward(self, pixel_values):
        return pixel_values * (2 if pixel_values.shape[-1] > 60 else 3)


def test_a_model_that_branches_on_the_size_of_its_picture_gets_a_fixed_one(tmp_path):
    from onnx_fp16.export.saving import save_graph
    from onnx_fp16.export.sizes import trace_with_free_picture
    from onnx_fp16.export.tracing import Computation

    module, example = BranchesOnItsSize(), {"pixel_values": normal(2, 3, 32, 32)}
    computation = Computation(module, lambda feed: {"y": module(**feed)})
    exported = trace_with_free_picture(computation, example, {"pixel_values": {0: "batch_size"}}, "pixel_values")
    with pytest.warns(match="one height and width only"):
        save_graph(exported, tmp_path / "model.onnx", None)
    graph = GraphFile(tmp_path / "model.onnx")
    assert graph.shape("pixel_values") == ["batch_size", 3, 32, 32]
    np.testing.assert_allclose(graph.run(example)["y"], example["pixel_values"] * 3)
