"""Models in which a picture's features take the place of marked tokens."""

import json

import numpy as np
import onnx
import pytest

from onnx_fp16 import InputError, OptimizationConfig, VerificationError, optimize, verify
from onnx_fp16.samples.builtin import photographs
from onnx_fp16.samples.conversations import PARTS
from onnx_fp16.samples.preprocessing import Preprocessor
from tests.export import tiny_models
from tests.export.helpers import distance, run
from tests.export.tiny_models import torch, transformers


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    source, out = tiny_models.llava(tmp_path_factory.mktemp("source")), tmp_path_factory.mktemp("out")
    samples = tmp_path_factory.mktemp("samples")
    photographs()[1].save(samples / "flower.png")
    (samples / "prompts.txt").write_text("what is this?\nname a colour.\n")
    return source, out, optimize(source, out, samples=samples)


def test_it_becomes_the_three_graphs_of_transformers_js(llava):
    _, _, report = llava
    assert list(report.graphs) == [f"onnx/{stem}_fp16.onnx" for stem in PARTS]
    assert (report.verdict, report.answer.passed, report.graphs["onnx/embed_tokens_fp16.onnx"].rows) == (
        "passed",
        True,
        2,
    )
    assert json.loads(json.dumps(report.to_dict()))["answer"]["tokens"] == 24 and "all three graphs" in str(report)


def test_together_they_give_torchs_logits(llava):
    source, out, _ = llava
    batch = Preprocessor(source).conversation(photographs()[0][1], "how many?")
    see, embed, decoder = (out / f"onnx/{stem}_fp16.onnx" for stem in PARTS)
    embeddings = run(embed, batch)["inputs_embeds"]
    embeddings[batch["input_ids"] == len(tiny_models.VOCABULARY)] = run(see, batch)["image_features"][0]
    feed = batch | {"inputs_embeds": embeddings, "position_ids": np.arange(embeddings.shape[1])[None]}
    feed |= {f"past_key_values.0.{kind}": np.zeros((1, 2, 0, 16), np.float16) for kind in ("key", "value")}
    model = transformers.AutoModelForImageTextToText.from_pretrained(source)
    expected = model(**{name: torch.tensor(values) for name, values in batch.items()}).logits.detach().numpy()
    assert distance(run(decoder, feed)["logits"], expected) < 1e-2


def test_errors_that_each_graph_is_allowed_can_fail_the_answer(llava, tmp_path):
    source, out, _ = llava
    path = out / "onnx/vision_encoder_fp16.onnx"
    intact, model = path.read_bytes(), onnx.load(path)
    weight = next(each for each in model.graph.initializer if "linear_2.weight" in each.name)
    weight.raw_data = (-onnx.numpy_helper.to_array(weight)).tobytes()
    onnx.save(model, path)
    with pytest.raises(VerificationError, match="all three graphs") as raised:
        verify(source, out, OptimizationConfig(output_tolerances={"image_features": lambda *_: True}))
    path.write_bytes(intact)
    assert {each.verdict for each in raised.value.report.graphs.values()} == {"passed"}


def test_a_model_that_does_more_with_its_picture_is_refused(llava, tmp_path, monkeypatch):
    kind = transformers.LlavaModel
    own = kind.get_image_features

    def doubled(*arguments, **options):
        found = own(*arguments, **options)
        found.pooler_output = [each * 2 for each in found.pooler_output]
        return found

    monkeypatch.setattr(kind, "get_image_features", doubled)
    with pytest.raises(InputError, match="does more with a picture"):
        optimize(llava[0], tmp_path / "out")
