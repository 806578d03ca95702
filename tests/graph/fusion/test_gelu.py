import numpy as np
import pytest

from onnx_fp16 import OptimizationConfig, optimize
from onnx_fp16.testing import simulated_session
from tests.graph.fusion.graphs import ERF_GELU, TANH_GELU, feed, fused, graph, renamed
from tests.kit import normal, run

SPELLINGS = {
    "erf": ERF_GELU,
    "erf, half on the gate": ERF_GELU.replace(
        "m = Mul(x, gate)  y = Mul(m, half)", "m = Mul(half, gate) y = Mul(x, m)"
    ),
    "erf, divided by two": ERF_GELU.replace("Mul(m, half)", "Div(m, two)"),
    "tanh": TANH_GELU,
    "tanh, cube as products": TANH_GELU.replace("cube = Pow(x, three)", "xx = Mul(x, x)  cube = Mul(xx, x)"),
    "tanh, factored": """
        h = Mul(x, half)  a = Mul(x, slope)  c = Mul(cubic, x)  cc = Mul(c, x)  s = Add(one, cc)  u = Mul(a, s)
        t = Tanh(u)  gate = Add(one, t)  y = Mul(h, gate)""",
}

LOOKALIKES = {
    "another width": ERF_GELU.replace("root2", "two"),
    "another factor": ERF_GELU.replace("half", "quarter"),
    "another offset": ERF_GELU.replace("one", "two"),
    "another cubic term": TANH_GELU.replace("cubic", "quarter"),
    "a gate from another value": "z = Neg(x) " + ERF_GELU.replace("Div(x,", "Div(z,"),
}

BIASED = "pre = Add(b, x) "
CUTS = {
    "split": "left, right = Split<axis=-1>(pre) ",
    "slices": "left = Slice(pre, first, middle_at, last)  right = Slice(pre, middle_at, end_at, last) ",
}


@pytest.mark.parametrize("body", SPELLINGS.values(), ids=SPELLINGS)
def test_spelled_out_gelu_becomes_one_node_from_opset_20(body):
    assert fused(graph(body, opset=20), feed(), level=1).ops == {"Gelu": 1}
    assert not fused(graph(body, opset=19), feed(), level=1).counts


@pytest.mark.parametrize("body", LOOKALIKES.values(), ids=LOOKALIKES)
def test_lookalike_is_left_alone(body):
    assert not fused(graph(body, opset=20), feed()).counts


@pytest.mark.parametrize("opset", [13, 20])
@pytest.mark.parametrize(("body", "op"), [(ERF_GELU, "BiasGelu"), (TANH_GELU, "FastGelu")], ids=["erf", "tanh"])
def test_level_2_takes_the_bias_in(body, op, opset):
    assert fused(graph(BIASED + renamed(body, x="pre"), opset=opset), feed()).ops == {op: 1}


def test_bias_that_something_else_needs_stays_outside():
    model = graph(BIASED + renamed(ERF_GELU, x="pre"), outputs="float[B,S,48] y, float[B,S,48] pre")
    assert fused(model, feed()).ops == {"Add": 1, "Gelu": 1}


def test_constant_that_adds_axes_is_not_dropped():
    model = graph(ERF_GELU, outputs="float[1,B,S,48] y", opset=20, half=np.full((1, 1, 1, 1), 0.5, np.float32))
    assert not fused(model, feed()).counts


def gated(cut="split", width=2560, **swap):
    body = BIASED + CUTS[cut] + renamed(renamed(ERF_GELU, x="right", y="act") + " y = Mul(left, act)", **swap)
    bounds = {"middle_at": [width // 2], "end_at": [width]} if cut == "slices" else {}
    return graph(body, f"float[B,S,{width}] x", f"float[B,S,{width // 2}] y", b=normal(width), **bounds)


@pytest.mark.parametrize("cut", CUTS)
def test_gated_gelu_becomes_one_node(cut, tmp_path):
    result, given = fused(gated(cut)), {"x": normal(1, 2, 2560)}
    assert result.ops == {"BiasSplitGelu": 1}
    optimize(result.model, tmp_path / "half.onnx", OptimizationConfig(verify=False))
    with simulated_session(tmp_path / "half.onnx") as session:
        np.testing.assert_allclose(session.run(None, given)[0], run(gated(cut), given)[0], rtol=5e-3, atol=1e-2)


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("change", [{"width": 64}, {"left": "right", "right": "left"}], ids=["width", "halves swapped"])
def test_gated_gelu_that_the_kernel_does_not_compute_is_left_alone(cut, change):
    assert "BiasSplitGelu" not in fused(gated(cut, **change)).ops
