"""fp32 models, each with a feed, that onnxruntime rewrites or splits when it loads them on CUDA."""

import numpy as np

from tests.kit import matrix, normal, parse

WIDTH = 64
X = {"x": normal(2, 8, WIDTH)}
IMAGE = {"x": normal(2, 8, 8, 8)}
_SIGNATURE = "(float[N,8,64] x) => (float[N,8,64] y)"


def _projected(body, opset=17, **stored):
    """`body` makes `out` of `h`, between two products."""
    text = f"{_SIGNATURE} {{ h = MatMul(x, w) \n {body} \n y = MatMul(out, v) }}"
    return parse(text, opset, w=matrix(WIDTH, WIDTH), v=matrix(WIDTH, WIDTH, seed=2), **stored), X


def _convolved(body, opset=17, **stored):
    """`body` makes `out` of `h`, between two convolutions."""
    text = f"(float[N,8,8,8] x) => (float[A,8,B,C] y) {{ h = Conv(x, w) \n {body} \n y = Conv(out, v) }}"
    kernels = {name: normal(8, 8, 1, 1, scale=0.35, seed=seed) for seed, name in enumerate("wv")}
    return parse(text, opset, ir=10, **kernels, **stored), IMAGE


def _gain():
    return 1 + normal(WIDTH, scale=0.1)


def _statistics():
    return {name: 1 + normal(8, scale=0.1, seed=seed) for seed, name in enumerate(("g", "b", "mean", "variance"))}


def transformer():
    model = parse(
        """(int64[N,T] input_ids, int64[N,T] attention_mask) => (float[N,T,64] y) {
            embedded = Gather(table, input_ids)
            x = LayerNormalization(embedded, g, b)
            seen = Cast<to=1>(attention_mask)
            unseen = Sub(one, seen)
            penalty = Mul(unseen, lowest)
            mask = Unsqueeze(penalty, middle)
            size = Shape(x)
            leading = Slice(size, zero, two)
            split = Concat<axis=0>(leading, heads)
            q1 = MatMul(x, wq)  q2 = Reshape(q1, split)  q = Transpose<perm=[0,2,1,3]>(q2)
            k1 = MatMul(x, wk)  k2 = Reshape(k1, split)  k = Transpose<perm=[0,2,3,1]>(k2)
            v1 = MatMul(x, wv)  v2 = Reshape(v1, split)  v = Transpose<perm=[0,2,1,3]>(v2)
            scores = MatMul(q, k)
            scaled = Div(scores, four)
            masked = Add(scaled, mask)
            weights = Softmax(masked)
            mixed = MatMul(weights, v)
            ordered = Transpose<perm=[0,2,1,3]>(mixed)
            joined = Reshape(ordered, size)
            attended = Add(joined, x)
            up = MatMul(attended, wu)
            argument = Div(up, root)  erf = Erf(argument)  gate = Add(erf, one)  gated = Mul(up, gate)
            gelu = Mul(gated, half)
            down = MatMul(gelu, wd)
            summed = Add(down, attended)
            y = LayerNormalization(summed, g, b)
        }""",
        table=normal(100, WIDTH),
        g=_gain(),
        b=normal(WIDTH, scale=0.1, seed=1),
        **{name: matrix(WIDTH, WIDTH, seed) for seed, name in enumerate(("wq", "wk", "wv", "wu", "wd"))},
        **{"one": 1.0, "half": 0.5, "four": 4.0, "root": 2**0.5, "lowest": np.finfo(np.float32).min},
        **{"middle": [1, 2], "zero": [0], "two": [2], "heads": [4, 16]},
    )
    mask = (np.arange(8) < np.array([[8], [5]])).astype(np.int64)
    return model, {"input_ids": np.random.default_rng(0).integers(0, 100, (2, 8)), "attention_mask": mask}


def convnet():
    model = parse(
        """(float[N,8,8,8] x) => (float[N,16] y) {
            c = Conv<pads=[1,1,1,1]>(x, w)
            n = BatchNormalization(c, g, b, mean, variance)
            r = Relu(n)
            s = Add(r, x)
            m = MaxPool<kernel_shape=[2,2], strides=[2,2]>(s)
            big = Resize(m, "", scales)
            a = GlobalAveragePool(big)
            f = Flatten(a)
            y = Gemm(f, v)
        }""",
        w=normal(8, 8, 3, 3, scale=0.12),
        v=matrix(8, 16),
        scales=[1.0, 1.0, 2.0, 2.0],
        **_statistics(),
    )
    return model, IMAGE


def layer_norm():
    body = """
        [norm_mean] mean = ReduceMean<axes=[-1]>(h)
        [norm_centre] d = Sub(h, mean)
        [norm_square] squares = Pow(d, two)
        [norm_variance] variance = ReduceMean<axes=[-1]>(squares)
        [norm_guard] guarded = Add(variance, eps)
        [norm_root] deviation = Sqrt(guarded)
        [norm_divide] n = Div(d, deviation)
        [norm_gain] scaled = Mul(n, g)
        [norm_bias] out = Add(scaled, b)"""
    return _projected(body, two=2.0, eps=1e-5, g=_gain(), b=normal(WIDTH, scale=0.1, seed=1))


def rms_norm(square="Pow(h, two)"):
    body = f"""
        squares = {square}
        mean = ReduceMean<axes=[-1]>(squares)
        guarded = Add(mean, eps)
        root = Sqrt(guarded)
        n = Div(h, root)
        out = Mul(n, g)"""
    return _projected(body, two=2.0, eps=1e-6, g=_gain())


def scaled_product(scale):
    """onnxruntime folds both scales into one `alpha`, which CUDA rounds to fp16."""
    text = f"{_SIGNATURE} {{ a = Mul(x, s)  t = Transpose<perm=[0,2,1]>(x)  b = Mul(t, s)  p = MatMul(a, b)"
    model = parse(f"{text}  y = MatMul(p, u) }}", s=float(scale), u=matrix(8, WIDTH))
    return model, {"x": X["x"] / np.float32(scale)}


def cast_pair():
    return _projected("narrow = Cast<to=10>(h)  out = Cast<to=1>(narrow)")


def two_products():
    return _projected("[between] out = Tanh(h)")


def eye_like():
    body = "flat = Flatten<axis=2>(h)  eye = EyeLike(flat)  sum = Add(flat, eye)  out = Reshape(sum, size)"
    return _projected(body, size=[-1, 8, WIDTH])


def grid_sample():
    return _convolved("out = GridSample(h, grid)", grid=np.tanh(normal(2, 4, 4, 2)))


def old_clip():
    return _convolved("out = Clip(h, low, high)", 11, low=-1.0, high=1.0)


def old_roi_align():
    body = "out = RoiAlign<output_height=2, output_width=2>(h, boxes, images)"
    return _convolved(body, 13, boxes=[[0.0, 0.0, 4.0, 4.0], [2.0, 1.0, 7.0, 6.0]], images=[0, 1])


def batch_norm(variance=1.0):
    stored = _statistics()
    stored["variance"] *= variance
    stored["g"] *= variance**0.5
    return _convolved("r = Relu(h)  out = BatchNormalization(r, g, b, mean, variance)", **stored)


def float_range():
    body = """
        size = Shape(h)  last = Gather(size, axis)  end = Cast<to=1>(last)
        steps = Range(zero, end, one)  wave = Sin(steps)  out = Add(h, wave)"""
    return _projected(body, axis=2, zero=0.0, one=1.0)


def pooling(opset):
    return _convolved("e = Elu(h)  out = MaxPool<kernel_shape=[2,2]>(e)", opset)


# By name: the model and its feed, and the settings to convert it with.
CASES = {
    "transformer": (transformer(), {}),
    "convnet": (convnet(), {}),
    "layer_norm": (layer_norm(), {}),
    "layer_norm_in_fp32": (layer_norm(), {"node_block_list": ["norm_*"]}),
    "scales_that_underflow_as_alpha": (scaled_product(1 / 8192), {}),
    "scales_that_overflow_as_alpha": (scaled_product(256), {}),
    "fp16_weights_of_fp32_nodes": (two_products(), {"fp16": False, "weights_precision": "float16"}),
    "rms_norm": (rms_norm(), {}),
    "rms_norm_that_is_not_fused": (rms_norm("Mul(h, h)"), {}),
    "cast_pair": (cast_pair(), {}),
    "blocked_node": (two_products(), {"node_block_list": ["between"]}),
    "eye_like": (eye_like(), {}),
    "grid_sample": (grid_sample(), {}),
    "clip_at_opset_11": (old_clip(), {}),
    "roi_align_at_opset_13": (old_roi_align(), {}),
    "batch_norm": (batch_norm(), {}),
    "batch_norm_with_statistics_beyond_fp16": (batch_norm(1e6), {}),
    "range": (float_range(), {}),
    "pooling_at_opset_21": (pooling(21), {}),
    "pooling_at_opset_22": (pooling(22), {}),
}
