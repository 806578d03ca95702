import numpy as np
import pytest

from onnx_fp16.graph import walk
from onnx_fp16.testing import simulated_session
from tests.graph.fusion.graphs import (
    ATTENTION,
    HEADS,
    MASKED,
    MERGE,
    PROJECTIONS,
    SCORES,
    SIZE,
    feed,
    fused,
    graph,
    padded_feed,
    renamed,
)
from tests.kit import matrix, nodes, normal, run

UNMASKED = PROJECTIONS + SCORES + renamed(MERGE, masked="scores")
GUARDED = ATTENTION.replace("lowest", "minus_inf").replace(
    "c = MatMul(p, v)", "nan = IsNaN(p)  safe = Where(nan, zero, p)  c = MatMul(safe, v)"
)
ADDED = "bias = Where(keep, zero, lowest)  masked = Add(scores, bias)"


def attention_fused(*arguments, skip=()):
    return fused(*arguments, skip=[*skip, "PackedProjections"])


SPELLINGS = {
    "usual": ATTENTION,
    "divided": ATTENTION.replace("Mul(qk, quarter)", "Div(qk, four)"),
    "operands scaled": ATTENTION.replace(
        "qk = MatMul(q, kt)  scores = Mul(qk, quarter)",
        "qs = Mul(q, half)  ks = Mul(kt, half)  scores = MatMul(qs, ks)",
    ),
    "projection scaled": ATTENTION.replace("q2 = Reshape(q1,", "qs = Mul(q1, half)  q2 = Reshape(qs,"),
    "one transpose for the keys": ATTENTION.replace("[0,1,3,2]>(k)", "[0,2,3,1]>(k2)"),
    "keys without a bias": ATTENTION.replace("Reshape(k1,", "Reshape(k0,"),
    "filled": ATTENTION.replace(ADDED, "masked = Where(keep, scores, lowest)"),
    "filled where true": ATTENTION.replace(ADDED, "drop = Not(keep)  masked = Where(drop, lowest, scores)"),
    "zeros for a query with no key": GUARDED,
    "sizes read from inside": ATTENTION.replace(
        "y = Reshape(ct, merge)",
        "lead = Shape<end=2>(ct)  target = Concat<axis=0>(lead, last)  y = Reshape(ct, target)",
    ),
}

LOOKALIKES = {
    "softmax over the queries": ATTENTION.replace("axis=-1", "axis=2"),
    "weak fill": ATTENTION.replace(ADDED, "weak = Neg(two)  masked = Where(keep, scores, weak)"),
    "capped scores": ATTENTION.replace("scores = Mul(qk, quarter)", "scores = Tanh(qk)"),
    "scaled after the mask": ATTENTION.replace(
        "masked = Add(scores, bias)", "s = Add(scores, bias) masked = Mul(s, half)"
    ),
    "scaled probabilities": ATTENTION.replace("c = MatMul(p, v)", "pp = Mul(p, p)  c = MatMul(pp, v)"),
}


@pytest.mark.parametrize("body", SPELLINGS.values(), ids=SPELLINGS)
def test_self_attention_becomes_one_node_that_masks_as_the_source_does(body):
    result = attention_fused(graph(body, MASKED), padded_feed(), padded_feed(length=1))
    assert result.counts == {"Attention": 1}
    assert not result.ops.keys() & {"MatMul", "Softmax", "Transpose"}


@pytest.mark.parametrize("body", LOOKALIKES.values(), ids=LOOKALIKES)
def test_lookalike_is_left_alone(body):
    assert not attention_fused(graph(body, MASKED), padded_feed()).counts


@pytest.mark.parametrize("heads", [1, 2, 6])
def test_heads_are_read_from_the_graph(heads):
    result = attention_fused(graph(UNMASKED, split=[0, 0, -1, 48 // heads]), feed())
    assert result.counts == {"Attention": 1}
    assert walk.attribute(nodes(result.model, "Attention")[0], "num_heads") == heads


def test_values_that_are_narrower_than_the_keys_keep_their_projections_outside():
    narrow = {"wv": matrix(48, 24), "bv": normal(24), "split": [0, 0, HEADS, -1], "merge": [0, 0, 24]}
    result = attention_fused(graph(UNMASKED, outputs="float[B,S,24] y", **narrow), feed())
    assert result.counts == {"MultiHeadAttention": 1}


@pytest.mark.parametrize("body", [ATTENTION, GUARDED], ids=["finite", "guarded"])
def test_projections_stay_outside_when_packing_is_skipped(body):
    result = attention_fused(graph(body, MASKED), padded_feed(), skip=["Attention"])
    assert (result.counts, result.ops["MatMul"]) == ({"MultiHeadAttention": 1}, 3)


def test_shared_weight_is_not_stored_twice():
    result = attention_fused(graph(renamed(UNMASKED, y="a") + "y = MatMul(a, wq)"), feed())
    assert result.counts == {"MultiHeadAttention": 1}


def test_keys_that_are_an_output_keep_their_projection():
    result = attention_fused(graph(UNMASKED, outputs="float[B,S,48] y, float[B,3,S,16] k"), feed())
    assert result.counts == {"MultiHeadAttention": 1}


def test_probabilities_that_are_an_output_prevent_it():
    assert not attention_fused(graph(UNMASKED, outputs="float[B,S,48] y, float[B,3,S,S] p"), feed()).counts


@pytest.mark.parametrize("body", [ATTENTION, GUARDED], ids=["finite", "guarded"])
@pytest.mark.parametrize("output", ["float[B,3,S,16] c", "float[B,S,3,16] ct"])
def test_heads_that_are_not_merged_keep_their_layout(body, output):
    assert attention_fused(graph(body, MASKED, output), padded_feed()).counts == {"Attention": 1}


def test_position_bias_and_mask_become_one_bias():
    body = ATTENTION.replace("masked = Add(scores, bias)", "s = Add(scores, position)  masked = Add(bias, s)")
    model = graph(body, "float[B,6,48] x, bool[B,6] mask", position=normal(HEADS, 6, 6))
    assert attention_fused(model, padded_feed()).counts == {"Attention": 1}


@pytest.mark.parametrize("axis", ["T", "S"], ids=["named apart", "misnamed"])
def test_cross_attention_takes_each_length_from_its_own_input(axis):
    def model(name):
        body = ATTENTION.replace("MatMul(x, wq)", "MatMul(target, wq)")
        return graph(body, f"{MASKED}, float[B,{name},48] target", "float[?,?,48] y")

    result, given = attention_fused(model(axis)), padded_feed() | {"target": normal(4, 3, 48)}
    assert result.counts == {"MultiHeadAttention": 1}
    np.testing.assert_allclose(run(result.model, given)[0], run(model("T"), given)[0], atol=1e-4)


@pytest.mark.parametrize("past", [0, 4])
def test_a_cache_keeps_its_names(past):
    cached = " keys = Concat<axis=2>(past_k, k)  values = Concat<axis=2>(past_v, v) "
    body = PROJECTIONS + cached + renamed(ATTENTION.removeprefix(PROJECTIONS), k="keys", v="values")
    inputs = "float[B,S,48] x, bool[B,T] mask, float[B,3,P,16] past_k, float[B,3,P,16] past_v"
    model = graph(body, inputs, "float[B,S,48] y, float[B,3,T,16] keys, float[B,3,T,16] values")
    caches = {name: normal(4, HEADS, past, SIZE, seed=seed) for seed, name in enumerate(["past_k", "past_v"])}
    assert attention_fused(model, padded_feed(past + 2) | feed(4, 2) | caches).counts == {"MultiHeadAttention": 1}


def test_keys_that_all_heads_share_are_left_alone():
    shared = {name: matrix(48, SIZE, seed) for seed, name in enumerate(["wk", "wv"])}
    model = graph(UNMASKED, split=[0, 0, -1, SIZE], bk=normal(SIZE), bv=normal(SIZE), **shared)
    assert not attention_fused(model, feed()).counts


def test_reshape_that_regroups_the_tokens_is_not_taken_for_a_split():
    model = graph(UNMASKED, "float[2,6,48] x", "float[4,3,48] y", split=[4, 3, HEADS, SIZE])
    assert attention_fused(model, feed(2, 6)).counts == {"MultiHeadAttention": 1}


def test_layers_share_one_bias():
    second = {word: f"{word}_2" for word in (*"qkvpc", "kt", "qk", "scores", "keep", "bias", "masked", "ct")}
    second |= {f"{n}{at}": f"{n}{at}_2" for n in "qkv" for at in range(3)}
    result = attention_fused(
        graph(renamed(ATTENTION, y="a") + renamed(ATTENTION, x="a", **second), MASKED), padded_feed()
    )
    assert len({node.input[5] for node in nodes(result.model, "MultiHeadAttention")}) == 1
    assert result.counts == {"MultiHeadAttention": 2}


def test_query_with_no_key_gives_zeros_in_fp16_too(convert):
    model, report = convert(graph(GUARDED, MASKED), [padded_feed()], optimization_level=2)
    assert (report.verdict, len(nodes(model, "Attention")), report.fp16_flop_share) == ("passed", 1, 1)
    with simulated_session(model) as session:
        np.testing.assert_array_equal(session.run(None, padded_feed())[0][3], 0)


def test_mask_of_unknown_shape_is_left_alone_since_it_may_broadcast_the_scores():
    model = graph(ATTENTION.replace("Unsqueeze(mask, middle)", "Unsqueeze(mask, axes)"), MASKED + ", int64[2] axes")
    assert not attention_fused(model, padded_feed() | {"axes": np.array([1, 2])}).counts


def test_projections_that_stay_outside_become_one_product():
    result = fused(graph(ATTENTION, MASKED), padded_feed(), skip=["Attention"])
    assert (result.counts["PackedProjections"], result.ops["MatMul"]) == (1, 1)


def test_attention_at_opset_9_says_why_it_is_left():
    result = fused(graph(UNMASKED.replace("axis=-1", "axis=3"), opset=9), feed())
    assert ("MultiHeadAttention", "the opset is below 10") in result.declined.values()
