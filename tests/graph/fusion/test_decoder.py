import numpy as np
import pytest

from tests.graph.fusion.decoder import decoder, decoder_feed
from tests.graph.fusion.graphs import fused, graph
from tests.kit import nodes, normal

FEEDS = [decoder_feed(new, past) for new, past in ((5, 0), (1, 7), (8, 5), (3, 4))]


def test_a_decoder_layer_gets_rotary_positions_and_attention_with_its_cache():
    result = fused(decoder(), *FEEDS)
    assert {"RotaryEmbedding": 2, "MultiHeadAttention": 1, "PackedProjections": 1}.items() <= result.counts.items()
    assert not result.ops.keys() & {"Softmax", "Neg"}
    assert nodes(result.model, "MultiHeadAttention")[0].output[1:] == ["keys", "values"]


def test_the_fused_layer_passes_in_fp16_with_left_padding(convert):
    _, report = convert(decoder(), FEEDS, optimization_level=2)
    assert (report.verdict, report.fp16_flop_share, report.fusions["MultiHeadAttention"]) == ("passed", 1, 1)


@pytest.mark.parametrize(
    ("old", "new", "kind", "reason"),
    [
        ("(angles, angles)", "(angles, frequencies_too)", "RotaryEmbedding", "two halves of its angles"),
        ("Mul(qk, quarter)", "Tanh(qk)", "MultiHeadAttention", "not just a scaled product"),
    ],
)
def test_the_report_says_why_a_near_match_was_declined(convert, old, new, kind, reason):
    def edit(body):
        return body.replace(old, new).replace("twice =", "frequencies_too = Mul(angles, two)  twice =")

    _, report = convert(decoder(edit), verify=False, optimization_level=2)
    assert kind not in report.fusions
    assert any(each.fusion == kind and reason in each.reason for each in report.declined)


def embeddings():
    return graph(
        """word = Gather(words, ids)  place = Gather(places, position_ids)  total = Add(word, place)
        y = LayerNormalization(total, g, b)""",
        "int64[B,S] ids, int64[1,S] position_ids",
        words=normal(30, 48),
        places=normal(400, 48),
    )


def test_the_embeddings_and_their_norm_become_one_node():
    result = fused(embeddings(), {"ids": np.arange(12).reshape(2, 6), "position_ids": np.arange(2, 8)[None]})
    assert result.counts == {"EmbedLayerNormalization": 1}
