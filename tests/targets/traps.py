"""Models that are right in fp16 on CUDA, and wrong in a browser or on ARM64. Each function also gives a feed."""

import numpy as np

from tests.kit import matrix, normal, parse


def pooled_image():
    text = """(float[N,4,H,W] x) => (float[N,4,1,1] y) {
        c = Conv(x, w)  r = Clip(c, low, high)  [pool] p = GlobalAveragePool(r)  y = Conv(p, w)
    }"""
    model = parse(text, w=np.abs(normal(4, 4, 1, 1)), low=0.0, high=6.0)
    return model, {"x": 1 + normal(1, 4, 96, 96, scale=0.1)}


def wide_picture():
    text = """(float[1,2,2,1200] x) => (float[1,2,?,?] y) {
        p = Pad(x, pads)  u = ConvTranspose<kernel_shape=[1,4], strides=[1,2]>(p, w)  y = Resize<mode="linear">(u, "", scales)
    }"""
    model = parse(text, w=normal(2, 2, 1, 4), scales=[1.0, 1, 2, 2], pads=[0, 0, 0, 1] * 2)
    return model, {"x": normal(1, 2, 2, 1200)}


def erf_near_zero():
    text = "(float[N,48] x) => (float[N,48] y) { h = MatMul(x, w) [erf] e = Erf(h) y = MatMul(e, v) }"
    return parse(text, w=matrix() / 200, v=matrix(seed=2)), {"x": normal(4, 48)}


def cancelling_halves():
    """Its running sum rises far above its result."""
    half = np.abs(normal(120, 16, scale=0.1)).astype(np.float16).astype(np.float32)
    model = parse("(float[N,240] x) => (float[N,16] y) { [sum] y = MatMul(x, w) }", w=np.concatenate([half, -half]))
    return model, {"x": np.round(200 + normal(8, 240, scale=2))}


def long_layers():
    """Long sums, in each operator that can be added up in parts."""
    text = """(float[N,128,3,3] x) => (float[N,8] y) {
        c = Conv<kernel_shape=[3,3]>(x, k, b)  f = Flatten(c)  m = MatMul(f, w)  y = Gemm<transB=1, alpha=0.5>(m, v, d)
    }"""
    stored = {"k": normal(16, 128, 3, 3) / 34, "b": normal(16), "w": matrix(16, 2048), "v": matrix(2048, 8).T.copy()}
    return parse(text, **stored, d=normal(8)), {"x": normal(4, 128, 3, 3)}


TRAPS = {each.__name__: each for each in (pooled_image, wide_picture, erf_near_zero, cancelling_halves, long_layers)}
