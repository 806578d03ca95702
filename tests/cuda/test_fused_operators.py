"""Every fused operator runs on every kind of GPU at any length, and fusing saves calls. Over the stand-in libraries."""

import itertools

import numpy as np
import pytest

from tests.cuda.models import CASES
from tests.graph.fusion.decoder import decoder, decoder_feed
from tests.graph.fusion.graphs import ATTENTION, MASKED, block, graph, padded_feed
from tests.graph.fusion.test_decoder import embeddings
from tests.graph.fusion.test_gelu import gated
from tests.kit import OLD_RUNTIME, nodes, normal, parse, run
from tests.stand_ins.placement import calls_of_one_run, cost_of_new_lengths, refused_feeds

LENGTHS = (1, 5, 8, 12, 13, 14, 16, 21, 64, 301)
PAIRS = list(itertools.product(LENGTHS, repeat=2))


def cross_attention():
    body = ATTENTION.replace("MatMul(x, wq)", "MatMul(target, wq)")
    return graph(body, f"{MASKED}, float[B,T,48] target", "float[B,T,48] y")


def ids(length):
    return {"ids": np.zeros((2, length), np.int64), "position_ids": np.arange(length)[None]}


# For each model: the operators that it must get, and its feeds by their lengths.
FUSED = {
    "encoder": (block, {"Attention", "SkipLayerNormalization", "BiasGelu"}, {n: padded_feed(n) for n in LENGTHS}),
    "cross attention": (
        cross_attention,
        {"MultiHeadAttention"},
        {(queries, keys): padded_feed(keys) | {"target": normal(4, queries, 48)} for queries, keys in PAIRS},
    ),
    "decoder": (
        decoder,
        {"MultiHeadAttention", "RotaryEmbedding"},
        {(new, past): decoder_feed(new, past - 1) for new, past in PAIRS},
    ),
    "embeddings": (embeddings, {"EmbedLayerNormalization"}, {n: ids(n) for n in LENGTHS}),
    "gated": (gated, {"BiasSplitGelu"}, {n: {"x": normal(1, n, 2560)} for n in LENGTHS}),
}


@pytest.mark.parametrize("name", FUSED)
def test_no_compute_capability_refuses_a_length(over_stand_ins, convert, name):
    make, operators, feeds = FUSED[name]
    model, _ = convert(make(), verify=False, optimization_level=2)
    assert operators <= {node.op_type for node in nodes(model)}
    for capability in (75, 80, 86, 89, 90, 120):
        assert over_stand_ins(refused_feeds, model.SerializeToString(), feeds, capability) == {}, capability


def test_without_the_spare_row_ampere_would_refuse_some_lengths(over_stand_ins, convert, monkeypatch):
    monkeypatch.setattr("onnx_fp16.graph.fusion.query_rows.may_be_misaligned", lambda lengths: False)
    model, _ = convert(cross_attention(), verify=False, optimization_level=2)
    assert (8, 13) in over_stand_ins(refused_feeds, model.SerializeToString(), FUSED["cross attention"][2], 86)


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm", "transformer"])
def test_the_default_level_adds_no_calls_but_the_casts_at_the_ends(over_stand_ins, convert, name):
    (model, feed), _ = CASES[name]
    before, after = (
        over_stand_ins(calls_of_one_run, each.SerializeToString(), feed) for each in (model, convert(model, [feed])[0])
    )
    assert 0 < after <= before + 2


def test_level_2_saves_an_encoder_a_quarter_of_its_calls(over_stand_ins, convert):
    feed = padded_feed()
    models = (convert(block(), [feed], optimization_level=level)[0] for level in (1, 2))
    plain, fused = (over_stand_ins(calls_of_one_run, model.SerializeToString(), feed) for model in models)
    assert fused <= 0.75 * plain


def test_with_the_options_that_the_report_names_no_token_builds_a_cudnn_plan(over_stand_ins, convert):
    model, report = convert(decoder(), verify=False, optimization_level=2)
    steps = [decoder_feed(1, past) for past in range(8, 12)]
    (_, by_default), (_, as_advised) = (
        over_stand_ins(cost_of_new_lengths, model.SerializeToString(), steps, 90, options)
        for options in ({}, report.serving.provider_options)
    )
    assert as_advised == 0 and (by_default > 0 or OLD_RUNTIME) and "sdpa_kernel" in str(report)


def test_a_decoder_whose_cache_old_releases_would_corrupt_has_a_node_that_they_refuse(convert):
    model, report = convert(decoder(), verify=False, optimization_level=2)
    assert (len(nodes(model, "CausalConvWithState")), report.serving.oldest_onnxruntime) == (1, "1.25")
    plain, report = convert(decoder(), verify=False)
    assert not nodes(plain, "CausalConvWithState") and report.serving.provider_options == {}


def test_attention_without_a_mask_gets_a_bias_so_that_no_kernel_adds_up_in_fp16(convert):
    text = """(float[B,S,48] x) => (float[B,3,S,16] y) {
        r = Reshape(x, heads) q = Transpose<perm=[0,2,1,3]>(r) k = Transpose<perm=[0,2,3,1]>(r)
        s = MatMul(q, k) p = Softmax<axis=3>(s) y = MatMul(p, q) }"""
    model, _ = convert(parse(text, heads=[0, 0, 3, 16]), {"x": normal(2, 5, 48, scale=0.3)}, optimization_level=2)
    (fused,) = nodes(model, "MultiHeadAttention")
    assert fused.input[5]


def test_wide_attention_whose_values_have_another_size_runs(over_stand_ins, convert):
    def heads(name, order):
        return (
            f"{name}1 = MatMul(x, w{name}) {name}2 = Reshape({name}1, heads) {name} = Transpose<perm={order}>({name}2)"
        )

    text = f"""(float[B,S,16] x) => (float[B,32,S,128] y) {{
        {heads("q", [0, 2, 1, 3])} {heads("k", [0, 2, 3, 1])} {heads("v", [0, 2, 1, 3])}
        s = MatMul(q, k) p = Softmax<axis=3>(s) y = MatMul(p, v) }}"""
    weights = {"wq": normal(16, 32 * 192), "wk": normal(16, 32 * 192, seed=1), "wv": normal(16, 32 * 128)}
    model, report = convert(parse(text, heads=[0, 0, 32, -1], **weights), verify=False, optimization_level=2)
    assert report.fusions["MultiHeadAttention"] == 1
    assert over_stand_ins(refused_feeds, model.SerializeToString(), {5: {"x": normal(1, 5, 16)}}, 90) == {}


def test_every_id_is_looked_up_before_the_fused_kernel_sees_it(convert):
    source = embeddings()
    model, _ = convert(source, verify=False, fp16=False, optimization_level=2)
    (fused,), lookups = nodes(model, "EmbedLayerNormalization"), {node.output[0] for node in nodes(model, "Gather")}
    assert {fused.input[0], fused.input[8]} <= lookups
    feed = ids(5) | {"ids": np.full((2, 5), -1)}
    np.testing.assert_allclose(run(model, feed)[0], run(source, feed)[0], atol=1e-5)
