"""Converted models on the real CUDA provider, over the stand-in libraries."""

import pytest

from tests.cuda.models import CASES
from tests.kit import nodes, runs_in
from tests.stand_ins.placement import operators_on_cuda


@pytest.fixture(scope="module")
def on_cuda(over_stand_ins):
    return lambda model: over_stand_ins(operators_on_cuda, model.SerializeToString())


@pytest.mark.parametrize("verify", [False, True], ids=["unverified", "verified"])
@pytest.mark.parametrize("name", CASES)
def test_a_converted_model_loads_with_no_more_copies_than_in_fp32(on_cuda, convert, name, verify):
    (model, feed), settings = CASES[name]
    converted, report = convert(model, [feed] if verify else None, verify=verify, **settings)
    assert report.fp16_weight_share > 0.5
    assert on_cuda(converted)["Memcpy"] <= on_cuda(model)["Memcpy"]


@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("eye_like", "EyeLike"),
        ("grid_sample", "GridSample"),
        ("clip_at_opset_11", "Clip"),
        ("roi_align_at_opset_13", "RoiAlign"),
    ],
)
def test_forcing_an_operator_without_a_kernel_to_fp16_shows_as_copies(on_cuda, convert, name, op):
    (model, _), _ = CASES[name]
    forced, _ = convert(model, verify=False, op_allow_list=[op])
    assert on_cuda(forced)["Memcpy"] > on_cuda(model)["Memcpy"]


def test_a_layer_norm_in_fp32_loads_only_because_it_is_shielded_from_its_cast(on_cuda, convert):
    (model, _), settings = CASES["layer_norm_in_fp32"]
    converted, _ = convert(model, verify=False, **settings)
    assert runs_in(converted, "norm_bias") == ["float"]
    assert on_cuda(converted)["LayerNormalization"] == 1
    (shield,) = nodes(converted, "Sum")
    shield.op_type = "Identity"
    with pytest.raises(RuntimeError, match="bound to different types"):
        on_cuda(converted)


@pytest.mark.parametrize("name", ["scales_that_underflow_as_alpha", "scales_that_overflow_as_alpha"])
def test_scales_are_not_folded_into_an_alpha_that_fp16_cannot_hold(on_cuda, convert, name):
    (model, feed), _ = CASES[name]
    assert on_cuda(model)["Mul"] == 0
    converted, _ = convert(model, [feed])
    assert on_cuda(converted)["Mul"] > 0 or runs_in(converted, "MatMul")[0] == "float"


@pytest.mark.parametrize(
    ("name", "fused"),
    [("layer_norm", "LayerNormalization"), ("rms_norm", "SimplifiedLayerNormalization"), ("transformer", "Gelu")],
)
def test_conversion_leaves_the_patterns_that_onnxruntime_fuses(on_cuda, convert, name, fused):
    (model, feed), _ = CASES[name]
    assert on_cuda(convert(model, [feed])[0])[fused] == on_cuda(model)[fused] == 1


def test_the_casts_of_fp16_weights_for_fp32_nodes_are_folded_at_load(on_cuda, convert):
    (model, _), settings = CASES["fp16_weights_of_fp32_nodes"]
    converted, report = convert(model, verify=False, **settings)
    assert len(nodes(converted, "Cast")) == 2
    assert on_cuda(converted)["Cast"] == 0
    assert report.widened_weight_share == 1
