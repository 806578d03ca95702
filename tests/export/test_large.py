"""Checkpoints whose weights stay in their shards, and whose layers are traced once for each kind."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnx_fp16 import InputError, OptimizationConfig, VerificationError, optimize, verify
from onnx_fp16.storage import hub, tensors
from tests.export import tiny_models
from tests.export.helpers import distance, run
from tests.export.tiny_models import TOKENS, WIDTHS, torch, transformers

SIZES = TOKENS | WIDTHS | {"num_key_value_heads": 1, "num_hidden_layers": 3, "initializer_range": 0.1, "head_dim": 16}
ALTERNATING = {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3, "sliding_window": 4}
FAMILIES = {
    "tied, in bf16": ("LlamaForCausalLM", torch.bfloat16, {"tie_word_embeddings": True}),
    "sliding and full in turn, in fp16": ("Gemma3ForCausalLM", torch.float16, ALTERNATING),
    "experts, in fp32": ("MixtralForCausalLM", torch.float32, {"num_local_experts": 2, "num_experts_per_tok": 2}),
}
IDS = np.random.default_rng(0).integers(4, 80, (2, 11))


def sharded(folder, architecture, dtype, settings):
    torch.manual_seed(0)
    kind = getattr(transformers, architecture)
    kind(kind.config_class(**SIZES | settings)).to(dtype).save_pretrained(folder, max_shard_size=20_000)
    tiny_models.tokenizer().save_pretrained(folder)
    return folder


def assert_logits_are_torchs(source, graph):
    feed = {"input_ids": IDS, "attention_mask": np.ones_like(IDS), "position_ids": np.tile(np.arange(11), (2, 1))}
    feed |= {each.name: np.zeros((2, 1, 0, 16), np.float16) for each in onnx.load(graph).graph.input[3:]}
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")
    assert distance(run(graph, feed)["logits"], model(torch.tensor(IDS)).logits.detach().numpy()) < 1e-2


@pytest.fixture
def as_if_large(monkeypatch):
    """Every matrix stays in its shard, and every model runs in segments."""
    monkeypatch.setattr("onnx_fp16.export.absent_weights.LEAST_ELEMENTS", 500)
    monkeypatch.setenv("ONNX_FP16_SEGMENT_BYTES", "30000")


@pytest.fixture
def traces(monkeypatch):
    """The fp32 graph of each trace, as it was saved."""
    from onnx_fp16.export import borrowing

    saved, save = [], borrowing.save
    monkeypatch.setattr(
        borrowing,
        "save",
        lambda model, path: (save(model, path), saved.append(onnx.load(path, load_external_data=False))),
    )
    return saved


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[pytest.mark.slow] * ("sliding" in name)) for name in FAMILIES]
)
def test_a_checkpoint_converts_from_its_shards_in_one_trace(tmp_path, as_if_large, traces, monkeypatch, family):
    source = sharded(tmp_path / "source", *FAMILIES[family])
    (report,) = optimize(source, tmp_path / "out", OptimizationConfig(probes=False)).graphs.values()
    (graph,) = traces
    borrowed = [each for each in map(tensors.borrowed, graph.graph.initializer) if each]
    assert len(borrowed) > 12 and {Path(each.span.path).parent for each in borrowed} == {source}
    assert (report.verdict, report.stepwise[0].steps) == ("passed", 32)
    monkeypatch.delenv("ONNX_FP16_SEGMENT_BYTES")
    assert_logits_are_torchs(source, tmp_path / "out/onnx/model_fp16.onnx")


def test_the_check_against_torch_catches_layers_that_were_taken_for_alike(tmp_path, traces, monkeypatch):
    monkeypatch.setattr("onnx_fp16.export.repeats._kind", lambda *_: "all alike")
    source = sharded(tmp_path / "source", "SmolLM3ForCausalLM", torch.float32, {"no_rope_layers": [1, 0, 1]})
    optimize(source, tmp_path / "out", OptimizationConfig(verify=False))
    assert len(traces) == 2
    assert_logits_are_torchs(source, tmp_path / "out/onnx/model_fp16.onnx")


def test_it_catches_a_reference_to_the_wrong_weight(tmp_path, as_if_large, monkeypatch):
    from onnx_fp16.export import tracing

    def swapped(module, sources=tracing.sources):
        found, name = sources(module), "model.model.layers.{}.mlp.up_proj.weight"
        return found | {name.format(2): found[name.format(1)]}

    monkeypatch.setattr(tracing, "sources", swapped)
    with pytest.raises(VerificationError, match="differs from torch"):
        optimize(sharded(tmp_path / "source", *FAMILIES["tied, in bf16"]), tmp_path / "out")


def test_a_users_file_cannot_borrow_from_outside_its_folder(tmp_path):
    (tmp_path / "secret").write_bytes(bytes(8192))
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]> g () => (float[2048] y) { y = Neg(w) }')
    weight = model.graph.initializer.add(name="w", data_type=1, dims=[2048])
    tensors.borrow(weight, tensors.Borrowed(tensors.Span(str(tmp_path / "secret"), 0, 8192), 1))
    (tmp_path / "model").mkdir()
    (tmp_path / "model/m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="outside the model's folder"):
        optimize(tmp_path / "model/m.onnx", tmp_path / "out.onnx")


@pytest.mark.parametrize(
    ("settings", "size", "cause"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, 1, "is quantised"),
        ({"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}, 1, "keeps state"),
        ({}, 10**18, "Not enough disk space for the download"),
    ],
)
def test_what_cannot_work_is_refused_before_the_download(tmp_path, monkeypatch, settings, size, cause):
    (folder := tmp_path / "cache").mkdir()
    (folder / "config.json").write_text(
        json.dumps({"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]} | settings)
    )
    monkeypatch.setattr(hub, "snapshot", lambda *_: hub.Snapshot(folder, ["config.json", "model.safetensors"]))
    monkeypatch.setattr(hub, "size_of", lambda _: size)
    monkeypatch.setattr(hub, "download", lambda address: pytest.fail(f"{address} was downloaded"))
    with pytest.raises(InputError, match=cause):
        optimize("someone/model", tmp_path / "out")


def test_four_bit_weights_keep_a_stream_beyond_fp16_finite_and_state_their_own_cost(tmp_path):
    source = sharded(tmp_path / "source", "Gemma3ForCausalLM", torch.float32, {})
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    for layer in model.model.layers:
        layer.post_feedforward_layernorm.weight.data += 4e4
    model.save_pretrained(source)
    config = OptimizationConfig(weights_precision="int4", target="webgpu", provider="simulated")
    report = optimize(source, tmp_path / "out", config)
    only = report.graphs["onnx/model_q4f16.onnx"]
    assert (only.verdict, only.quantisation.matrices) == ("passed", 21) and only.error < 1e-2 < only.quantisation.error
    assert only.quantisation.top1_agreement < 1 and str(report).splitlines()[2].startswith("4-BIT WEIGHTS")
    assert json.loads((tmp_path / "out/config.json").read_text())["transformers.js_config"]["dtype"] == "q4f16"
    again = verify(source, tmp_path / "out", OptimizationConfig(target="webgpu", provider="simulated"))
    assert again.graphs["onnx/model_q4f16.onnx"].quantisation == only.quantisation
