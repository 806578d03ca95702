"""Graphs to fuse, and a check that fusing leaves their results alone."""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np
import onnx

from onnx_fp16.graph import edit
from onnx_fp16.graph.canonical import canonicalise
from onnx_fp16.graph.fusion import fuse
from onnx_fp16.graph.optimise import run_passes
from onnx_fp16.graph.passes import Context
from onnx_fp16.graph.passes.dead import prune
from onnx_fp16.storage import tensors
from onnx_fp16.storage.contents import all_tensors
from onnx_fp16.storage.reader import load
from onnx_fp16.storage.scratch import scratch_space
from onnx_fp16.targets import CUDA
from tests.kit import matrix, nodes, normal, parse, run

WIDTH, HEADS, SIZE = 48, 3, 16
LOWEST = float(np.finfo(np.float32).min)


class Result(NamedTuple):
    model: onnx.ModelProto
    counts: dict
    declined: dict
    ops: Counter


def fused(source, *feeds, level=2, protected=(), skip=()):
    """Fuses the model, and asserts that it is valid, has no dead node, and answers each feed as before."""
    with scratch_space() as scratch:
        model = canonicalise(load(source, scratch)).model
        context = Context(model, frozenset(protected), scratch)
        run_passes(context, level)
        done = fuse(context, [f for f in CUDA.fusions if f.level <= level and f.kind not in skip])
        for tensor, _ in all_tensors(model):
            tensors.inline(tensor)
    onnx.checker.check_model(model)
    assert prune(edit.copy(model)) == 0
    assert (model.ir_version, model.opset_import[0]) == (source.ir_version, source.opset_import[0])
    for feed in feeds:
        for after, before in zip(run(model, feed), run(source, feed), strict=True):
            assert after.shape == before.shape and np.isfinite(before).all()
            np.testing.assert_allclose(after, before, rtol=1e-4, atol=1e-4)
    return Result(model, done.counts, done.declined, Counter(node.op_type for node in nodes(model)))


def graph(body, inputs="float[B,S,48] x", outputs="float[B,S,48] y", opset=17, **stored):
    """The body may use those of `STORED` that it likes."""
    words = set(body.replace("(", " ").replace(")", " ").replace(",", " ").split())
    used = {name: values for name, values in STORED.items() if name in words}
    return parse(f"({inputs}) => ({outputs}) {{ {body} }}", opset, 10, **used | stored)


STORED = {
    **{"zero": 0.0, "half": 0.5, "one": 1.0, "two": 2.0, "three": 3.0, "four": 4.0, "quarter": 0.25, "eps": 1e-5},
    **{"lowest": LOWEST, "minus_inf": -np.inf, "root2": 2**0.5, "cubic": 0.044715, "slope": (2 / np.pi) ** 0.5},
    **{name: normal(WIDTH, seed=seed) for seed, name in enumerate(["g", "b", "bq", "bk", "bv", "bo"])},
    **{name: matrix(seed=seed) for seed, name in enumerate(["wq", "wk", "wv", "wo"])},
    **{"split": [0, 0, HEADS, SIZE], "merge": [0, 0, WIDTH], "middle": [1, 2], "first": [0], "last": [-1]},
}

LAYER_NORM = """
    mean = ReduceMean<axes=[-1]>(x)  d = Sub(x, mean)  square = Pow(d, two)  var = ReduceMean<axes=[-1]>(square)
    guarded = Add(var, eps)  std = Sqrt(guarded)  n = Div(d, std)  scaled = Mul(n, g)  y = Add(scaled, b)"""

RMS_NORM = """
    square = Pow(x, two)  var = ReduceMean(square, last)  guarded = Add(var, eps)  std = Sqrt(guarded)
    inverse = Reciprocal(std)  n = Mul(x, inverse)  y = Mul(g, n)"""

ERF_GELU = "u = Div(x, root2)  e = Erf(u)  gate = Add(e, one)  m = Mul(x, gate)  y = Mul(m, half)"

TANH_GELU = """
    h = Mul(x, half)  cube = Pow(x, three)  c = Mul(cube, cubic)  s = Add(x, c)  u = Mul(s, slope)  t = Tanh(u)
    gate = Add(t, one)  y = Mul(h, gate)"""

PROJECTIONS = " ".join(
    f"{n}0 = MatMul(x, w{n})  {n}1 = Add({n}0, b{n})  {n}2 = Reshape({n}1, split) {n} = Transpose<perm=[0,2,1,3]>({n}2)"
    for n in "qkv"
)
SCORES = " kt = Transpose<perm=[0,1,3,2]>(k)  qk = MatMul(q, kt)  scores = Mul(qk, quarter) "
PADDING = " keep = Unsqueeze(mask, middle)  bias = Where(keep, zero, lowest)  masked = Add(scores, bias) "
MERGE = " p = Softmax<axis=-1>(masked)  c = MatMul(p, v)  ct = Transpose<perm=[0,2,1,3]>(c)  y = Reshape(ct, merge) "
ATTENTION = PROJECTIONS + SCORES + PADDING + MERGE
MASKED = "float[B,S,48] x, bool[B,S] mask"


def renamed(body, **names):
    """The text with whole words replaced."""
    return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), body)


def block(**stored):
    """A transformer layer."""
    tail = """
        o = MatMul(attended, wo)  ob = Add(o, bo)  sum = Add(ob, x)  normal = LayerNormalization(sum, g, b)
        up = MatMul(normal, w_up)  pre = Add(up, b)"""
    body = renamed(ATTENTION, y="attended") + tail + " " + renamed(ERF_GELU, x="pre")
    return graph(body, MASKED, w_up=matrix(seed=9), **stored)


def feed(batch=2, length=5, **more):
    return {"x": normal(batch, length, WIDTH), **more}


def padded_feed(length=6):
    """Rows that are full, padded on the right, padded on the left, and all padding."""
    at = np.arange(length)
    return feed(4, length, mask=np.stack([at >= 0, at < 2, at >= 2, at < 0]))
