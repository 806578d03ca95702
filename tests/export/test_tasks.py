"""Each task, on a tiny random model: inferred, exported, converted, and held against transformers."""

import json
from functools import partial

import numpy as np
import onnx
import pytest

from onnx_fp16 import InputError, OptimizationConfig, optimize
from onnx_fp16.samples.preprocessing import Preprocessor
from onnx_fp16.storage.folder import ModelFolder
from tests.export import tiny_models
from tests.export.helpers import axes, distance, run
from tests.export.tiny_models import torch, transformers

TOKENS = ["batch_size", "sequence_length"]
TEXT = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), TOKENS)


def texts():
    return dict(tiny_models.tokenizer()(["a cat", "two dogs ran far", "no", "yes, 42", "x"], padding=True))


def noise(name, *shape):
    return lambda: {name: np.random.default_rng(1).standard_normal(shape, dtype=np.float32)}


def bert(head):
    return partial(tiny_models.bert, head=head)


# The checkpoint, a feed, the inputs' axes and the outputs' axes.
CASES = {
    "feature-extraction": (bert("Model"), texts, TEXT, {"last_hidden_state": [*TOKENS, 32]}),
    "text-classification": (bert("ForSequenceClassification"), texts, TEXT, {"logits": ["batch_size", 2]}),
    "token-classification": (bert("ForTokenClassification"), texts, TEXT, {"logits": [*TOKENS, 2]}),
    "question-answering": (
        bert("ForQuestionAnswering"),
        texts,
        TEXT,
        {"start_logits": TOKENS, "end_logits": TOKENS},
    ),
    "fill-mask": (bert("ForMaskedLM"), texts, TEXT, {"logits": [*TOKENS, 80]}),
    "image-classification": (
        tiny_models.vit,
        noise("pixel_values", 5, 3, 32, 32),
        {"pixel_values": ["batch_size", 3, 32, 32]},
        {"logits": ["batch_size", 5]},
    ),
    "ctc": (
        tiny_models.wav2vec2,
        noise("input_values", 5, 7777),
        {"input_values": TOKENS},
        {"logits": ["batch_size", "( sequence_length // 320 )", 80]},
    ),
}


@pytest.mark.parametrize("task", CASES)
def test_the_inferred_task_gives_what_transformers_gives(task, tmp_path):
    make, make_feed, inputs, outputs = CASES[task]
    source = make(tmp_path / "source")

    report = optimize(source, tmp_path / "out")

    assert report.verdict == "passed"
    path = tmp_path / "out/onnx/model_fp16.onnx"
    model = onnx.load(path)
    assert list(axes(model.graph.input).items()) == list(inputs.items())
    assert list(axes(model.graph.output).items()) == list(outputs.items())
    assert model.ir_version <= 10
    assert b"site-packages" not in path.read_bytes()
    architecture = transformers.AutoConfig.from_pretrained(source).architectures[0]
    feed = make_feed()
    with torch.no_grad():
        expected = getattr(transformers, architecture).from_pretrained(source)(
            **{name: torch.tensor(value) for name, value in feed.items()}
        )
    for name, value in run(path, feed).items():
        assert 0 < distance(value, expected[name]) < 1e-2


def test_without_an_architecture_only_a_models_sole_head_gives_the_task(tmp_path):
    def choose(model_type):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
        folder = ModelFolder(tmp_path, "source")
        return choose_task(Checkpoint(folder, Preprocessor(folder), trust_remote_code=False), None)

    from onnx_fp16.export.checkpoint import Checkpoint
    from onnx_fp16.export.tasks import choose_task

    assert choose("resnet").name == "image-classification"
    with pytest.raises(InputError, match="names no architecture"):
        choose("bert")


def test_a_given_task_beats_the_architecture_and_needs_no_tokenizer(tmp_path):
    source = tiny_models.bert(tmp_path / "source", "ForMaskedLM", preprocessor=None)

    with pytest.warns(match="no tokenizer"):
        report = optimize(source, tmp_path / "out", OptimizationConfig(task="feature-extraction"))

    (graph,) = report.graphs.values()
    assert (graph.verdict, graph.samples, list(graph.outputs)) == (
        "passed",
        "synthetic",
        ["last_hidden_state"],
    )


@pytest.mark.parametrize(
    ("head", "task", "message"),
    [
        ("Model", "text-classification", "lacks weights.*classifier.weight"),
        ("Model", "fillmask", "Did you mean 'fill-mask'"),
        ("Model", "ctc", "could not be loaded by AutoModelForCTC"),
        ("ForMultipleChoice", None, "does not run on inputs input_ids"),
    ],
)
def test_a_task_that_does_not_suit_the_checkpoint_is_refused(head, task, message, tmp_path):
    source = tiny_models.bert(tmp_path / "source", head)

    with pytest.raises(InputError, match=message):
        optimize(source, tmp_path / "out", OptimizationConfig(task=task))

    assert not (tmp_path / "out").exists()


def test_the_attention_of_wav2vec2_is_fused_on_built_in_speech(tmp_path):
    report = optimize(
        tiny_models.wav2vec2(tmp_path / "source"), tmp_path / "out", OptimizationConfig(optimization_level=2)
    )
    (graph,) = report.graphs.values()
    assert (graph.verdict, graph.fusions.get("Attention")) == ("passed", 1)
    assert "built-in samples" in str(report) and "given" not in str(report).splitlines()[1]
