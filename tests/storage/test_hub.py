"""Fetching models, against a mock hub."""

import json
import threading
from pathlib import Path

import onnx
import pytest
from huggingface_hub import constants

from onnx_fp16 import InputError, OptimizationConfig, optimize, verify
from onnx_fp16.storage import hub as fetching
from onnx_fp16.storage.fetch import open_folder
from tests.kit import dense, run, save
from tests.storage.mock_hub import GATED, MockHub, commit_of

UNVERIFIED = OptimizationConfig(verify=False)
APART = {"save_as_external_data": True, "location": "weights.bin"}


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with MockHub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
        settings = {"ENDPOINT": server.url, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": False}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in (settings | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
            monkeypatch.setattr(constants, name, value)
        yield server
        server.shutdown()


def folder_with(name, model=None, files=None, **options):
    (graphs := Path(name, "onnx")).mkdir(parents=True)
    if model:
        save(model, graphs / "model.onnx", **options)
    for path, content in (files or {}).items():
        Path(name, path).write_text(json.dumps(content))
    return Path(name)


def test_only_the_graph_and_the_data_that_it_names_are_fetched_and_then_it_works_offline(hub, monkeypatch):
    unwanted = dict.fromkeys(["onnx/model.onnx_data_old", "onnx/model_int8.onnx", "pytorch_model.bin"], 0)
    hub.publish("owner/model", folder_with("repo", dense()[0], unwanted | {"config.json": {}}, **APART))

    optimize("owner/model", "first", UNVERIFIED)
    assert sorted(hub.downloaded) == ["config.json", "onnx/model.onnx", "onnx/weights.bin"]

    hub.repositories.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    optimize("owner/model", "second", UNVERIFIED)
    assert Path("second/onnx/model_fp16.onnx").read_bytes() == Path("first/onnx/model_fp16.onnx").read_bytes()
    with pytest.raises(InputError, match="HF_HUB_OFFLINE is set"):
        optimize("owner/other", "third", UNVERIFIED)


def test_the_shards_are_those_that_the_index_names(hub):
    shard = "model.safetensors-00001-of-00001.safetensors"
    files = {"config.json": {}, "model.safetensors.index.json": {"weight_map": {"w": shard}}}
    hub.publish("owner/model", folder_with("repo", files=files | {shard: 0, "model-old.safetensors": 1}))
    open_folder("owner/model")
    assert set(hub.downloaded) == {*files, shard}


@pytest.mark.parametrize(
    ("source", "revision"),
    [
        ("hf://owner/model@v2/onnx/model.onnx", None),
        ("hf://models/owner/model@v2/onnx/model.onnx", None),
        ("hf://owner/model/onnx/model.onnx", "v2"),
        ("owner/model", "v2"),
    ],
)
def test_a_revision_is_pinned_and_reported(hub, source, revision):
    hub.publish("owner/model", folder_with("old", files={"onnx/model.onnx": "not a model"}))
    hub.publish("owner/model", folder_with("new", dense()[0], {"config.json": {}}, **APART), "v2")
    report = optimize(source, "out", OptimizationConfig(verify=False, revision=revision))
    assert getattr(report, "graphs", {"": report}).popitem()[1].revision == commit_of("v2")


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        (GATED, "gated. Ask for access.*hf auth login"),
        (f"hf://{GATED}/model.onnx", "gated. Ask for access"),
        ("owner/modle", "no such model. Check the spelling"),
        ("hf://owner/model@v9/onnx/model.onnx", "no revision 'v9'"),
        ("hf://owner/model/model.onnx", "no such file"),
    ],
)
def test_a_refusal_says_what_to_do(hub, source, advice):
    hub.publish("owner/model", folder_with("repo", dense()[0]))
    with pytest.raises(InputError, match=advice):
        optimize(source, "out")


def test_a_candidate_whose_data_the_cache_keeps_in_another_folder_passes(hub, convert, cli):
    model, feed = dense()
    hub.publish("owner/half", folder_with("repo", convert(model, verify=False)[0], **APART))
    address = "hf://owner/half/onnx/model.onnx"
    link = fetching.local_path("hf://owner/half/onnx/weights.bin")
    blob = link.resolve()
    (blob.parent / "ab").mkdir()
    link.unlink()
    link.symlink_to(blob.rename(blob.parent / "ab" / blob.name))

    assert verify(model, address, samples=[feed]).verdict == "passed"
    assert cli("benchmark", address, "--provider", "cpu")[0] == 0


def test_the_plain_copy_has_its_own_data_and_browser_settings_are_kept():
    modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    files = {"modules.json": modules, "config.json": {"transformers.js_config": {"device": "webgpu"}}}
    model, feed = dense()
    optimize(folder_with("repo", model, files), "out", OptimizationConfig(verify=False, external_data=True))

    Path("out/onnx/model_fp16.onnx_data").unlink()
    assert run(onnx.load("out/onnx/model.onnx"), feed)[0].shape == (4, 48)
    settings = json.loads(Path("out/config.json").read_text())["transformers.js_config"]
    assert (settings["device"], settings["dtype"]) == ("webgpu", "fp16")
