"""Models of many families, each from its config alone: exported, converted, and held against transformers."""

import numpy as np
import onnx
import pytest

from onnx_fp16 import OptimizationConfig, optimize
from onnx_fp16.samples.graph_file import GraphFile
from tests.export import tiny_models
from tests.export.architectures import MIXTURES, ONE_PASS, TROCR
from tests.export.helpers import axes, distance, run
from tests.export.tiny_models import torch, transformers

RANDOM = np.random.default_rng(5)
SLOW_TO_TRACE = ("Detr", "Segformer", "DepthAnything", "Switch", "GptOss")


def cases(architectures):
    return [pytest.param(name, marks=[pytest.mark.slow] * name.startswith(SLOW_TO_TRACE)) for name in architectures]


def converted(tmp_path, architecture, settings):
    source = tiny_models.save(tmp_path / "source", architecture, None, **settings)
    report = optimize(source, tmp_path / "out")
    assert report.verdict == "passed"
    for graph in report.graphs.values():
        # A random SigLIP gives logits near zero, whose relative error differs widely from row to row.
        assert graph.fp16_flop_share >= 0.85 or (architecture == "SiglipModel" and "amplifies" in " ".join(graph.notes))
    return getattr(transformers, architecture).from_pretrained(source).eval(), report


def unseen_feed(inputs):
    """Of sizes that no sample has."""
    sizes = {"batch_size": 2, "text_batch_size": 5, "image_batch_size": 2, "height": 96, "width": 160}
    feed = {}
    for name, declared in inputs.items():
        length = 9000 if name == "input_values" else 11
        shape = [size if isinstance(size, int) else sizes.get(size, length) for size in declared]
        if name == "input_ids":
            feed[name] = RANDOM.integers(4, 60, shape)
        else:
            feed[name] = np.ones(shape, np.int64) if "mask" in name else RANDOM.standard_normal(shape, np.float32)
    return feed


@pytest.mark.parametrize("architecture", cases(ONE_PASS))
def test_a_model_that_runs_once_needs_no_recipe(tmp_path, architecture):
    settings, outputs, takes_any_size = ONE_PASS[architecture]
    model, _ = converted(tmp_path, architecture, settings)

    path = tmp_path / "out/onnx/model_fp16.onnx"
    graph = onnx.load(path).graph
    assert [value.name for value in graph.output] == outputs
    inputs = axes(graph.input)
    assert (inputs.get("pixel_values", [])[-2:] == ["height", "width"]) == takes_any_size
    feed = unseen_feed(inputs)
    with torch.no_grad():
        expected = model(**{name: torch.from_numpy(values) for name, values in feed.items()})
    for name, actual in run(path, feed).items():
        assert distance(actual, expected[name]) < 2e-2


@pytest.mark.parametrize("architecture", cases(MIXTURES))
def test_a_mixture_of_experts_converts(tmp_path, architecture):
    _, report = converted(tmp_path, architecture, MIXTURES[architecture])
    assert all("The fp32 export is within" in graph.notes[0] for graph in report.graphs.values())


def test_experts_that_the_trace_never_routed_to_are_in_the_graph(tmp_path):
    """The trace sees 6 tokens, which reach at most 12 of these 64 experts."""
    settings = MIXTURES["MixtralForCausalLM"] | {"num_local_experts": 64}
    source = tiny_models.save(tmp_path / "source", "MixtralForCausalLM", None, **settings)
    optimize(source, tmp_path / "out", OptimizationConfig(fp16=False, verify=False))

    ids = np.arange(80)[None]
    with torch.no_grad():
        expected = transformers.MixtralForCausalLM.from_pretrained(source)(torch.tensor(ids), output_router_logits=True)
    assert len(expected.router_logits[0].topk(2).indices.unique()) > 24
    empty = {f"past_key_values.0.{kind}": np.zeros((1, 1, 0, 16), np.float32) for kind in ("key", "value")}
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": ids, **empty}
    assert distance(GraphFile(tmp_path / "out/onnx/model.onnx").run(feed)["logits"], expected.logits) < 1e-5


def test_image_to_text_has_an_encoder_and_a_merged_decoder(tmp_path):
    _, report = converted(tmp_path, "VisionEncoderDecoderModel", TROCR)
    assert list(report.graphs) == ["onnx/encoder_model_fp16.onnx", "onnx/decoder_model_merged_fp16.onnx"]


def test_a_timm_checkpoint_needs_only_the_export_extra(tmp_path):
    import timm

    torch.manual_seed(0)
    model = timm.create_model("test_resnet").eval()
    timm.models.save_for_hf(model, tmp_path / "source", safe_serialization=True)

    assert optimize(tmp_path / "source", tmp_path / "out").verdict == "passed"

    pixels = RANDOM.standard_normal((2, 3, 96, 128), np.float32)
    actual = run(tmp_path / "out/onnx/model_fp16.onnx", {"pixel_values": pixels})["logits"]
    assert distance(actual, model(torch.from_numpy(pixels)).detach()) < 1e-2
