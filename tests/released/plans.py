"""A model whose plan has a fusion, a repaired node, a rescaled product and a scaled stream.

To record a new release, run `python -m tests.released.plans tests/released/VERSION` on it.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from onnx_fp16 import OptimizationConfig, optimize
from tests.kit import matrix, normal, parse

FEED = {"x": normal(8, 48)}


def planned_model():
    text = """(float[N,48] x) => (float[N,48] y, float[N,48] large, float[N,48] normed) {
        [angle] a = MatMul(x, w) [wave] s = Sin(a) h = MatMul(s, v)
        d = Div(h, root) e = Erf(d) p = Add(e, one) g = Mul(h, p) y = Mul(g, half)
        [grow] large = MatMul(h, big)
        first = MatMul(x, loud) second = MatMul(h, louder) stream = Add(first, second)
        normed = LayerNormalization(stream, gain) }"""
    weights = {"w": matrix() * 200, "v": matrix(seed=1), "big": matrix(seed=2) * 2e4, "gain": np.ones(48, np.float32)}
    weights |= {"loud": matrix(seed=3) * 2e4, "louder": matrix(seed=4) * 2e4}
    return parse(text, root=2**0.5, one=1.0, half=0.5, **weights)


if __name__ == "__main__":
    plan = Path(sys.argv[1], "plans", "model.json")
    plan.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        config = OptimizationConfig(provider="simulated", optimization_level=2, save_plan=plan)
        optimize(planned_model(), Path(temporary, "model.onnx"), config, samples=[FEED])
