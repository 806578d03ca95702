"""Every fused operator runs on every kind of GPU at any length, and fusing saves calls. Over the stand-in libraries."""

import itertools

import numpy as np
import pytest

from tests.cuda.models import CASES
from tests.graph.fusion.decoder import decoder, decoder_feed
from tests.graph.fusion.graphs import ATTENTION, MASKED, block, graph, padded_feed
from tests.graph.fusion.test_decoder import embeddings
from tests.graph.fusion.test_gelu import gated
from tests.kit import nodes, normal
from tests.stand_ins.placement import calls_of_one_run, refused_feeds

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
