"""The rules for what samples can miss: each keeps a few nodes, and the model is right far beyond its samples."""

import numpy as np
import pytest

from onnx_fp16 import OptimizationConfig, verify
from tests.kit import matrix, normal, parse

X = normal(4, 48)


def case(inputs, body, feed, kept, outputs="float[?,?] y", **values):
    return parse(f"({inputs}) => ({outputs}) {{ {body} }}", w=matrix(), **values), feed, set(kept.split())


CASES = {
    "neighbours of a running total": case(
        "float[N,48] x",
        """h = MatMul(x, w) a = Abs(h) total = CumSum(a, axis) late = Slice(total, one, end) early = Slice(total, zero, last)
           d = Sub(late, early) y = MatMul(d, w)""",
        {"x": normal(4000, 48)},
        "CumSum Slice Sub",
        **{"axis": 0, "one": [1], "end": [10**9], "zero": [0], "last": [-1]},
    ),
    "a phase": case(
        "float[N,48] x",
        "a = Abs(x) total = CumSum(a, axis) angle = Mul(total, turn) s = Sin(angle) y = MatMul(s, w)",
        {"x": normal(500, 48)},
        "Abs CumSum Mul Sin",
        axis=0,
        turn=6.283,
    ),
    "boxes that are shifted by class": case(
        "float[1,N,4] boxes, float[1,1,N] scores, int64[1,N,1] labels",
        """f = Cast<to=1>(labels) offsets = Mul(f, far) scaled = Mul(boxes, gain) shifted = Add(scaled, offsets)
           y = NonMaxSuppression(shifted, scores, most, overlap)""",
        {
            "boxes": np.float32([[[0, 0, 10, 10], [1, 1, 11, 11], [20, 20, 30, 30]]]),
            "scores": np.float32([[[0.9, 0.8, 0.7]]]),
            "labels": np.full((1, 3, 1), 7),
        },
        "Mul Add NonMaxSuppression",
        "int64[?,3] y",
        **{"far": 7680.0, "gain": 2.0, "most": [9], "overlap": [0.5]},
    ),
    "prices less their neighbours": case(
        "float[N,49] x",
        "a = Slice(x, one, end, one) b = Slice(x, zero, last, one) d = Sub(a, b) y = MatMul(d, w)",
        {"x": 30000 + normal(4, 49)},
        "Slice Sub",
        **{"one": [1], "end": [49], "zero": [0], "last": [-1]},
    ),
    "bins": case(
        "float[N,1] x",
        "s = Mul(x, unit) over = Greater(s, edges) f = Cast<to=1>(over) y = MatMul(f, w)",
        {"x": np.float32(np.arange(48)[:, None] * 20 + 2000.5)},
        "Mul Greater",
        unit=0.5,
        edges=np.float32(np.arange(48) * 10 + 1000.1),
    ),
    "a Gram matrix": case(
        "float[N,48] x, float n",
        "h = MatMul(x, w) t = Transpose(h) g = MatMul(t, h) m = Div(g, n) y = MatMul(m, w)",
        {"x": normal(9000, 48) * 4, "n": np.array(9000, np.float32)},
        "MatMul Div",
    ),
    "a Gram matrix by Einsum": case(
        "float[N,48] x, float n",
        'h = MatMul(x, w) r = Relu(h) g = Einsum<equation="nc,nd->cd">(r, h) m = Div(g, n) y = MatMul(m, w)',
        {"x": normal(9000, 48) * 6, "n": np.array(9000, np.float32)},
        "Einsum Div",
    ),
    "a power spectrum": case(
        "float[N,48] x",
        "h = MatMul(x, w) p = Mul(h, h) b = MatMul(p, bank) l = Log(b) y = MatMul(l, w)",
        {"x": X * np.float32([[1e-3], [1], [30], [3000]])},
        "Mul MatMul Log",
        bank=np.abs(matrix(seed=3)),
    ),
    "a normalisation that is undone": case(
        "float[N,48] x",
        """a = Abs(x) level = ReduceMax<axes=[1]>(a) n = Div(x, level) h = MatMul(n, w) y = Mul(h, level)""",
        {"x": X * 1e6},
        "Abs ReduceMax Div Mul",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_without_any_run_the_model_is_right_on_wide_traffic(convert, name):
    source, feed, kept = CASES[name]
    model, report = convert(source, verify=False)
    assert {node.op for node in report.kept_fp32 if node.rule != "joins an fp32 region"} == kept
    assert verify(source, model, OptimizationConfig(provider="simulated"), samples=feed).error < 5e-3


@pytest.mark.parametrize(
    "body",
    [
        "h = MatMul(x, w) t = Transpose(h) s = MatMul(q, t) p = Softmax(s) y = MatMul(p, h)",
        "h = MatMul(x, w) t = Transpose(h) s = MatMul(h, t) y = MatMul(s, h)",
        "h = MatMul(x, w) b = Greater(h, edge) y = Where(b, h, x)",
        "h = MatMul(x, w) y = Add(h, x)",
    ],
)
def test_what_only_looks_alike_stays_in_fp16(convert, body):
    source = parse(f"(float[N,48] x, float[5,48] q) => (float[?,48] y) {{ {body} }}", w=matrix(), edge=0.3)
    assert convert(source, verify=False)[1].kept_fp32 == []
