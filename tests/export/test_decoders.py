"""Decoders and encoder-decoders, with their caches."""

import json

import numpy as np
import onnx
import pytest

from onnx_fp16 import InputError, optimize
from onnx_fp16.interface.decoding import first_feed
from onnx_fp16.samples.graph_file import GraphFile
from tests.export import tiny_models
from tests.export.helpers import FLOAT, FLOAT16, assert_greedy, axes, distance, documented, run, types
from tests.export.tiny_models import torch, transformers

PROMPTS = np.random.default_rng(0).integers(4, 80, (5, 7))
MERGED = "onnx/decoder_model_merged_fp16.onnx"
REPORTS = {}


def converted(make, folders):
    source, out = make(folders.mktemp("source")), folders.mktemp("out")
    REPORTS[out] = optimize(source, out)
    assert REPORTS[out].verdict == "passed"
    return source, out


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return converted(tiny_models.llama, tmp_path_factory)


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return converted(tiny_models.t5, tmp_path_factory)


def test_a_decoder_has_optimums_names_in_order_and_an_fp16_cache(llama):
    graph = onnx.load(llama[1] / "onnx/model_fp16.onnx").graph
    cache = [f"{layer}.{kind}" for layer in (0, 1) for kind in ("key", "value")]

    assert list(axes(graph.input).items()) == [
        ("input_ids", ["batch_size", "sequence_length"]),
        ("attention_mask", ["batch_size", "past_sequence_length + sequence_length"]),
        ("position_ids", ["batch_size", "sequence_length"]),
        *((f"past_key_values.{name}", ["batch_size", 1, "past_sequence_length", 16]) for name in cache),
    ]
    assert list(types(graph.output).items()) == [
        ("logits", FLOAT),
        *((f"present.{n}", FLOAT16) for n in cache),
    ]
    assert set(types(graph.input[3:]).values()) == {FLOAT16}


def test_tokens_alone_make_a_whole_first_step(llama):
    graph = GraphFile(llama[1] / "onnx/model_fp16.onnx")
    feed = graph.feed(first_feed(graph.interface, {"input_ids": PROMPTS}))

    assert feed["position_ids"][-1].tolist() == list(range(7))
    assert (feed["past_key_values.1.value"].shape, feed["past_key_values.1.value"].dtype) == ((5, 1, 0, 16), "float16")


def test_a_tied_embedding_is_stored_once(llama):
    weights = onnx.load(llama[1] / "onnx/model_fp16.onnx").graph.initializer

    assert [sorted(weight.dims) for weight in weights].count([32, 80]) == 1


def test_the_documented_loop_continues_text_as_torch_does(llama):
    tokens = documented("continue_text")(llama[1], PROMPTS)

    model = transformers.AutoModelForCausalLM.from_pretrained(llama[0])
    logits = model(torch.tensor(np.hstack([PROMPTS, tokens[:, :-1]]))).logits[:, -20:]
    assert_greedy(tokens, logits.detach().numpy(), near_tie=0.01)


def test_a_merged_decoder_has_optimums_order_and_takes_its_guess_at_the_head_size(t5):
    graph = onnx.load(t5[1] / MERGED).graph
    cache = [f"{n}.{part}.{kind}" for n in (0, 1) for part in ("decoder", "encoder") for kind in ("key", "value")]
    pasts = [f"past_key_values.{name}" for name in cache]
    feed = {
        "encoder_attention_mask": [[1]],
        "input_ids": [[0]],
        "encoder_hidden_states": np.ones((1, 1, 32), "f"),
    }

    assert list(types(graph.input)) == [*feed, *pasts, "use_cache_branch"]
    assert list(types(graph.output).items()) == [
        ("logits", FLOAT),
        *((f"present.{n}", FLOAT16) for n in cache),
    ]
    feed |= dict.fromkeys(pasts, np.zeros((1, 3, 0, 32 // 3), np.float16)) | {"use_cache_branch": [False]}
    assert run(t5[1] / MERGED, feed)["present.1.encoder.key"].shape == (1, 3, 1, 8)


def test_the_branches_of_a_merged_decoder_share_their_weights(t5):
    weights = onnx.load(t5[1] / MERGED).graph.initializer

    assert [sorted(weight.dims) for weight in weights].count([32, 64]) == 4  # Two a layer.


def test_the_documented_loop_answers_as_torch_does(t5):
    tokens = documented("answer")(t5[1], PROMPTS, start_token=0)

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(t5[0])
    logits = model(torch.tensor(PROMPTS), labels=torch.tensor(tokens)).logits
    assert_greedy(tokens, logits.detach().numpy(), near_tie=0.01)


def test_a_speech_model_decodes_from_its_encoders_output(tmp_path_factory):
    source, out = converted(tiny_models.whisper, tmp_path_factory)
    features = np.random.default_rng(0).standard_normal((5, 80, 200), dtype=np.float32)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(source)

    hidden = run(out / "onnx/encoder_model_fp16.onnx", {"input_features": features})["last_hidden_state"]
    tokens = documented("greedy")(out / MERGED, np.full((5, 1), 3), 10, encoder_hidden_states=hidden)

    with torch.no_grad():
        expected = model(torch.tensor(features), labels=torch.tensor(tokens))
    assert distance(hidden, expected.encoder_last_hidden_state) < 1e-2
    assert_greedy(tokens, expected.logits.numpy(), near_tie=0.01)


def test_a_model_with_recurrent_state_is_refused(tmp_path):
    source = tiny_models.save(
        tmp_path / "s", "MambaForCausalLM", **tiny_models.TOKENS, hidden_size=8, num_hidden_layers=1
    )

    with pytest.raises(InputError, match="state that a key-value cache does not hold"):
        optimize(source, tmp_path / "out")


def test_a_decoder_has_a_genai_config_and_an_encoder_decoder_has_none(llama, t5):
    model = json.loads((llama[1] / "genai_config.json").read_text())["model"]
    decoder = model["decoder"]
    assert (decoder["filename"], decoder["num_hidden_layers"], decoder["num_key_value_heads"]) == (
        "onnx/model_fp16.onnx",
        2,
        1,
    )
    assert (decoder["head_size"], model["eos_token_id"], decoder["session_options"]) == (
        16,
        1,
        {"provider_options": []},
    )
    assert not (t5[1] / "genai_config.json").exists()


def test_benchmark_times_a_decoder_as_its_cache_grows(llama, cli, monkeypatch):
    from onnx_fp16.runtime.executor import Session

    lengths, own = [], Session.time_once
    monkeypatch.setattr(
        Session, "time_once", lambda *given: lengths.append(given[1]["attention_mask"].shape[1]) or own(*given)
    )
    status, out, _ = cli("benchmark", llama[1] / "onnx/model_fp16.onnx", "--provider", "cpu")
    assert (status, set(np.diff(lengths)), len(lengths)) == (0, {1}, 32) and "for a new token" in out


def test_heads_that_optimum_cannot_bind_are_named(t5):
    assert "use_io_binding=False" in " ".join(REPORTS[t5[1]].graphs[MERGED].notes)
