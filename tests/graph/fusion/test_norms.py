import numpy as np
import pytest

from onnx_fp16.graph import walk
from tests.graph.fusion.graphs import LAYER_NORM, RMS_NORM, feed, fused, graph, renamed
from tests.kit import normal

SPELLINGS = {
    "usual": LAYER_NORM,
    "product for the square": LAYER_NORM.replace("Pow(d, two)", "Mul(d, d)"),
    "reciprocal": LAYER_NORM.replace("n = Div(d, std)", "r = Reciprocal(std)  n = Mul(r, d)"),
    "one over": LAYER_NORM.replace("n = Div(d, std)", "r = Div(one, std)  n = Mul(d, r)"),
    "power": LAYER_NORM.replace(
        "std = Sqrt(guarded)  n = Div(d, std)", "e = Neg(half) r = Pow(guarded, e) n = Mul(d, r)"
    ),
    "positive axis": LAYER_NORM.replace("[-1]", "[2]"),
    "no shift": LAYER_NORM.replace("scaled = Mul(n, g)  y = Add(scaled, b)", "y = Mul(g, n)"),
    "no parameters": LAYER_NORM.replace("n = Div(d, std)  scaled = Mul(n, g)  y = Add(scaled, b)", "y = Div(d, std)"),
}

LOOKALIKES = {
    "another axis": LAYER_NORM.replace("[-1]", "[1]"),
    "two different axes": LAYER_NORM.replace("[-1]>(x)", "[1]>(x)"),
    "fourth power": LAYER_NORM.replace("Pow(d, two)", "Pow(d, four)"),
    "epsilon outside the root": LAYER_NORM.replace(
        "guarded = Add(var, eps)  std = Sqrt(guarded)", "r = Sqrt(var)  std = Add(r, eps)"
    ),
    "times the deviation": LAYER_NORM.replace("Div(d, std)", "Mul(d, std)"),
}

RESIDUAL = "h = MatMul(in, wo)  hb = Add(h, bo)  x = Add(in, hb) "
INPUT = "float[B,S,48] in"
GIVEN = {"in": feed()["x"]}


@pytest.mark.parametrize("body", SPELLINGS.values(), ids=SPELLINGS)
def test_spelled_out_layer_norm_becomes_one_node(body):
    assert fused(graph(body), feed(), level=1).ops == {"LayerNormalization": 1}


@pytest.mark.parametrize("body", LOOKALIKES.values(), ids=LOOKALIKES)
def test_lookalike_is_left_alone(body):
    assert not fused(graph(body), feed(), level=1).counts


def test_tiny_epsilon_is_kept():
    result = fused(graph(LAYER_NORM, eps=1e-12), {"x": normal(2, 5, 48, scale=1e-6)}, level=1)
    assert walk.attribute(result.model.graph.node[0], "epsilon") == np.float32(1e-12)


def test_two_trailing_axes_are_normalised_together():
    model = graph(LAYER_NORM.replace("[-1]", "[1,2]"), "float[B,5,48] x", g=normal(5, 48), b=normal(5, 48, seed=1))
    assert fused(model, feed(), level=1).ops == {"LayerNormalization": 1}


def test_scale_along_another_axis_stays_outside():
    model = graph(LAYER_NORM, "float[B,48,48] x", g=normal(48, 1))
    assert fused(model, feed(length=48), level=1).ops == {"LayerNormalization": 1, "Mul": 1, "Add": 1}


def test_norm_whose_deviation_is_an_output_is_left_alone():
    assert not fused(graph(LAYER_NORM, outputs="float[B,S,48] y, float[B,S,1] std"), feed(), level=1).counts


@pytest.mark.parametrize(
    ("body", "opset", "counts"),
    [(LAYER_NORM, 16, {}), (RMS_NORM, 22, {}), (RMS_NORM, 23, {"RMSNormalization": 1})],
    ids=["layer norm at 16", "rms norm at 22", "rms norm at 23"],
)
def test_level_1_uses_only_what_the_opset_has(body, opset, counts):
    assert fused(graph(body, opset=opset), feed(), level=1).counts == counts


@pytest.mark.parametrize(
    ("body", "opset", "op"),
    [
        (LAYER_NORM, 12, "SkipLayerNormalization"),
        (LAYER_NORM, 17, "SkipLayerNormalization"),
        (SPELLINGS["no shift"], 17, "SkipLayerNormalization"),
        (RMS_NORM, 18, "SkipSimplifiedLayerNormalization"),
        (RMS_NORM, 23, "SkipSimplifiedLayerNormalization"),
    ],
)
@pytest.mark.parametrize("outputs", ["float[B,S,48] y", "float[B,S,48] y, float[B,S,48] x"], ids=["alone", "with sum"])
def test_bias_residual_and_norm_become_one_node(body, opset, op, outputs):
    result = fused(graph(RESIDUAL + body, INPUT, outputs, opset), GIVEN)
    assert result.ops == {"MatMul": 1, op: 1}
    assert len(result.model.graph.node[1].output) == (4 if "x" in outputs else 1)


def test_sum_that_is_read_before_the_norm_and_by_two_norms_stays_available():
    body = (
        RESIDUAL + "early = Tanh(x)  a = LayerNormalization(x, g)  c = LayerNormalization(x, b)  y = Sum(early, a, c)"
    )
    assert fused(graph(body, INPUT), GIVEN).counts == {"SkipLayerNormalization": 1}


@pytest.mark.parametrize("declared", ["[N,S,48]", "[B,1,48]", "[?,S,48]"])
def test_sum_that_may_broadcast_is_left_alone(declared):
    body = "sum = Add(other, x) " + renamed(LAYER_NORM, x="sum")
    other = normal(2, 1, 48) if "1" in declared else normal(1, 5, 48)
    result = fused(graph(body, f"float[B,S,48] x, float{declared} other"), feed(other=other))
    assert result.counts == {"LayerNormalization": 1}
