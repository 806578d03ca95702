"""A tiny random diffusers pipeline whose VAE overflows in plain fp16, as Stable Diffusion XL's does."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest

from onnx_fp16 import optimize
from onnx_fp16.report import html, junit, text
from tests.export import tiny_models
from tests.export.helpers import axes
from tests.export.tiny_models import torch, transformers

diffusers = pytest.importorskip("diffusers", reason="needs the diffusers extra")


def overflowing_vae():
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    vae = diffusers.AutoencoderKL(block_out_channels=[16, 32], norm_num_groups=4, **blocks)
    vae.decoder.up_blocks[0].upsamplers[0].conv.weight.data *= 1e5
    return vae.eval()


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=32,
        attention_head_dim=2,
    )
    words = transformers.CLIPTextConfig(**tiny_models.TOKENS, **tiny_models.WIDTHS, max_position_embeddings=120)
    pipeline = diffusers.StableDiffusionPipeline(
        overflowing_vae(),
        transformers.CLIPTextModel(words),
        tiny_models.tokenizer(),
        unet,
        diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipeline.save_pretrained(folder / "source")
    return optimize(folder / "source", folder / "out"), folder / "out"


def test_this_vae_is_not_finite_in_plain_fp16():
    torch.manual_seed(0)
    assert not overflowing_vae().half().decode(torch.randn(1, 4, 16, 16).half()).sample.isfinite().all()


def test_the_picture_is_right_with_nearly_all_work_in_fp16(result):
    report, _ = result
    assert report.verdict == "passed"
    assert 35 < report.picture.psnr < np.inf
    assert all(graph.fp16_flop_share >= 0.9 for graph in report.graphs.values())


def test_the_folder_has_optimums_names(result):
    report, out = result
    assert set(report.graphs) == {f"{p}/model.onnx" for p in ("text_encoder", "unet", "vae_decoder", "vae_encoder")}
    unet = onnx.load(out / "unet/model.onnx").graph
    assert list(axes(unet.input)) == ["sample", "timestep", "encoder_hidden_states"]
    assert axes(unet.input)["sample"] == ["batch_size", 4, "height", "width"]
    assert list(axes(unet.output)) == ["out_sample"]
    for name in ("model_index.json", "scheduler/scheduler_config.json", "vae_decoder/config.json"):
        assert json.loads((out / name).read_text())
    assert not list(out.rglob("*.safetensors"))


def test_the_reports_show_the_picture(result):
    report, _ = result
    page = html.render(report)
    assert report.picture.fp32_png != "" and page.count("data:image/png;base64,") == 2
    assert report.to_dict()["picture"]["psnr"] == report.picture.psnr


def test_a_wrong_picture_fails_though_every_graph_passed(result):
    report = replace(result[0], picture=replace(result[0].picture, psnr=12.0, passed=False))
    assert report.verdict == "failed"
    assert text.summary(report).startswith("FAILED as a pipeline. After 8 steps the picture has a PSNR of 12.0 dB")
    assert 'failures="1"' in junit.render(report)
