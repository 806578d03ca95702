"""Graphs that go wrong if all of them is made fp16, each with a feed on which that shows."""

import numpy as np

from tests.kit import matrix, normal, parse

ROWS = normal(8, 48)


def _between_layers(body, x=ROWS, **stored):
    text = f"(float[N,48] x) => (float[N,48] y) {{ h = MatMul(x, w)  {body}  y = MatMul(out, v) }}"
    return parse(text, w=matrix(), v=matrix(seed=2), **stored), {"x": x}


TRAPS = {
    "a square overflows": _between_layers("s = Mul(h, h)  out = Div(s, h)", ROWS * 400),
    "an epsilon vanishes": _between_layers("r = Relu(h)  e = Add(r, tiny)  out = Log(e)", tiny=1e-12),
    "a difference cancels": _between_layers("up = Add(h, far)  out = Sub(up, far)", far=3000.0),
    "an angle is large": _between_layers("out = Sin(h)", ROWS * 500),
    "a mean's sum overflows": _between_layers(
        "a = Abs(h)  m = ReduceMean<axes=[1]>(a)  out = Div(h, m)", ROWS * np.float32(4000)
    ),
    "a product overflows": _between_layers(
        "p = MatMul(h, big)  out = Mul(p, small)", big=matrix(seed=3) * 5e4, small=1e-4
    ),
}
