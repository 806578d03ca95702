"""One small case for each operator, with long axes where it sums. `a`, `b` and `c` are fed, and `y` is returned."""

import numpy as np

from tests.kit import normal

ROWS = (16, 256)
IMAGE = (1, 8, 48, 48)


def _weights(*shape, terms):
    return normal(*shape, scale=terms**-0.5)


def _positive(*shape, terms):
    return np.abs(normal(*shape)) / terms


UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish LeakyRelu
Log Neg Reciprocal Relu Round Shrink Sigmoid Sign Sin Sinh Softplus Sqrt Tan Tanh ThresholdedRelu
com.microsoft.Gelu com.microsoft.FastGelu com.microsoft.QuickGelu"""
REDUCTIONS = "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceSum ReduceSumSquare"
TOKENS = (1, 256, 128)
NORM = {"g": 1 + normal(4096, scale=0.1), "h": normal(4096, scale=0.1)}
CHANNELS = {"g": 1 + normal(8, scale=0.1), "h": normal(8, scale=0.1)}
ANGLES = np.outer(np.arange(256), 0.9 ** np.arange(16))
ROTARY = {"i": np.arange(256)[None], "cos": np.cos(ANGLES), "sin": np.sin(ANGLES)}

CASES = {
    # name: (nodes, the shapes of the inputs, stored tensors)
    **{op: (f"y = {op}(a)", [ROWS], {}) for op in UNARY.split()},
    **{op: (f"y = {op}(a, b)", [ROWS, ROWS], {}) for op in ("Add", "Sub", "Mul", "Div", "Max", "Min", "PRelu")},
    **{op: (f"y = {op}(a, k)", [(8, 4096)], {"k": [1]}) for op in REDUCTIONS.split()},
    "ReduceMean, first axis": ("y = ReduceMean(a, k)", [(2048, 2048)], {"k": [0]}),
    "ReduceSum, short axes": ("y = ReduceSum(a, k)", [(24, 2048, 20)], {"k": [0, 2]}),
    "ReduceProd": ("y = ReduceProd(a, k)", [(256, 3)], {"k": [1]}),
    "DequantizeLinear": (
        "w = DequantizeLinear(q, s)  y = Mul(a, w)",
        [ROWS],
        {"q": np.random.default_rng(0).integers(-128, 128, ROWS, np.int8), "s": np.full(ROWS[1], 0.0123)},
    ),
    "CumSum": ("y = CumSum(a, k)", [(4, 1024)], {"k": 1}),
    "Gelu, tanh": ('y = Gelu<approximate="tanh">(a)', [ROWS], {}),
    "Clip": ("y = Clip(a, low, high)", [ROWS], {"low": 0.0, "high": 6.0}),
    "Mod": ("y = Mod<fmod=1>(a, k)", [ROWS], {"k": 0.75}),
    "Pow": ("y = Pow(a, k)", [ROWS], {"k": 2.0}),
    "Pow, cube": ("y = Pow(a, k)", [ROWS], {"k": 3.0}),
    "Pow, root": ("y = Pow(a, k)", [ROWS], {"k": 0.3}),
    "Softmax": ("y = Softmax(a)", [(8, 512)], {}),
    "Softmax, long": ("y = Softmax(a)", [(2, 50000)], {}),
    "Softmax, first axis": ("y = Softmax<axis=0>(a)", [(2048, 8)], {}),
    "LpNormalization": ("y = LpNormalization(a)", [(8, 4096)], {}),
    "LayerNormalization": ("y = LayerNormalization(a, g, h)", [(8, 4096)], NORM),
    "RMSNormalization": ("y = RMSNormalization(a, g)", [(8, 4096)], NORM),
    "SimplifiedLayerNormalization": ("y = SimplifiedLayerNormalization(a, g)", [(8, 4096)], NORM),
    "InstanceNormalization": ("y = InstanceNormalization(a, g, h)", [IMAGE], CHANNELS),
    "BatchNormalization": ("y = BatchNormalization(a, g, h, h, g)", [IMAGE], CHANNELS),
    "MatMul": ("y = MatMul(a, w)", [(64, 1024)], {"w": _weights(1024, 256, terms=1024)}),
    "MatMul, like terms": ("y = MatMul(a, w)", [(16, 2048)], {"w": _positive(2048, 32, terms=2048)}),
    "MatMul, batch": ("y = MatMul(a, b)", [(4, 96, 256), (4, 256, 96)], {}),
    "MatMul, vector": ("y = MatMul(a, w)", [(1024,)], {"w": _weights(1024, 256, terms=1024)}),
    "MatMul, large bias": ("p = MatMul(a, w) y = Add(p, h)", [(16, 256)], {"w": _weights(256, 64, terms=256), "h": 4 + normal(64)}),
    "Gemm": ("y = Gemm(a, w, h)", [(16, 1024)], {"w": _weights(1024, 64, terms=1024), "h": normal(64)}),
    "Gemm, transposed": ("y = Gemm<transB=1>(a, w)", [(16, 1024)], {"w": _weights(64, 1024, terms=1024)}),
    "Einsum": ('y = Einsum<equation="bik,bjk->bij">(a, b)', [(2, 16, 1024), (2, 24, 1024)], {}),
    "Conv": ("y = Conv<pads=[1,1,1,1]>(a, w, h)", [(1, 64, 24, 24)], {"w": _weights(32, 64, 3, 3, terms=576), "h": normal(32)}),
    "Conv, depthwise": ("y = Conv<group=8, strides=[2,2]>(a, w)", [IMAGE], {"w": _weights(8, 1, 7, 7, terms=49)}),
    "Conv, one axis": ("y = Conv<dilations=[2]>(a, w)", [(1, 64, 128)], {"w": _weights(16, 64, 7, terms=448)}),
    "Conv, three axes": ("y = Conv(a, w)", [(1, 8, 6, 8, 8)], {"w": _weights(8, 8, 3, 3, 3, terms=216)}),
    "ConvTranspose": ("y = ConvTranspose<strides=[2,2]>(a, w)", [(1, 128, 8, 8)], {"w": _weights(128, 8, 4, 4, terms=512)}),
    "ConvTranspose, wide": ("y = ConvTranspose<strides=[2]>(a, w)", [(1, 4, 3000)], {"w": _weights(4, 4, 4, terms=8)}),
    "AveragePool": ("y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(a)", [IMAGE], {}),
    "AveragePool, wide": ("y = AveragePool<kernel_shape=[24,24], strides=[8,8]>(a)", [IMAGE], {}),
    "GlobalAveragePool": ("y = GlobalAveragePool(a)", [(1, 32, 56, 56)], {}),
    "MaxPool": ("y = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(a)", [IMAGE], {}),
    "GlobalMaxPool": ("y = GlobalMaxPool(a)", [IMAGE], {}),
    "Pad": ("y = Pad(a, p, k)", [ROWS], {"p": [1, 2, 0, 3], "k": 1.5}),
    "Resize": ('y = Resize<mode="linear">(a, "", scales)', [(1, 2, 2, 1500)], {"scales": [1.0, 1, 2, 2]}),
    "GridSample": ("y = GridSample(a, g)", [IMAGE], {"g": normal(1, 9, 9, 2, scale=0.5)}),
    "DFT": ("y = DFT(a)", [(4, 400, 1)], {}),
    "RotaryEmbedding": ("y = RotaryEmbedding<num_heads=4>(a, cos, sin, i)", [TOKENS], ROTARY),
    "Attention": ("y = Attention<q_num_heads=2, kv_num_heads=2>(a, b, c)", [TOKENS] * 3, {}),
    "com.microsoft.RotaryEmbedding": ("y = com.microsoft.RotaryEmbedding(a, i, cos, sin)", [TOKENS], ROTARY),
    "com.microsoft.BiasGelu": ("y = com.microsoft.BiasGelu(a, h)", [(8, 4096)], NORM),
    "com.microsoft.SkipLayerNormalization": ("y = com.microsoft.SkipLayerNormalization(a, b, g, h)", [(1, 8, 4096)] * 2, NORM),
    "com.microsoft.SkipSimplifiedLayerNormalization": ("y = com.microsoft.SkipSimplifiedLayerNormalization(a, b, g)", [(1, 8, 4096)] * 2, NORM),
    "com.microsoft.MultiHeadAttention": ("y = com.microsoft.MultiHeadAttention<num_heads=2>(a, b, c)", [TOKENS] * 3, {}),
    "com.microsoft.Attention": ("y = com.microsoft.Attention<num_heads=2>(a, w, h)", [TOKENS], {"w": _weights(128, 384, terms=128), "h": normal(384, scale=0.1)}),
    "com.microsoft.GroupQueryAttention": (
        'y, k, v = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(a, b, c, "", "", last, length)',
        [TOKENS, (1, 256, 64), (1, 256, 64)],
        {"last": np.int32([255]), "length": np.int32([256])},
    ),
    "com.microsoft.MatMulNBits": (
        "y = com.microsoft.MatMulNBits<K=1024, N=64, bits=4, block_size=32>(a, q, s)",
        [(16, 1024)],
        {"q": np.random.default_rng(0).integers(16, 256, (64, 32, 16), np.uint8), "s": 0.005 + _positive(64 * 32, terms=500)},
    ),
}  # fmt: skip

INPUTS = {
    "ordinary": lambda noise: noise,
    "small": lambda noise: noise / 100,
    "large": lambda noise: noise * 30,
    "like": lambda noise: 0.7 + noise / 50,
    "offset": lambda noise: 100 + noise,
}
"""Each makes an input from normal noise."""

OPSETS = {"RMSNormalization": 23, "RotaryEmbedding": 23, "Attention": 23, "GridSample": 19, "DFT": 19}
for _name in ("AveragePool", "AveragePool, wide"):
    OPSETS[_name] = 18
for _name in ("AveragePool", "GlobalAveragePool", "MaxPool", "Conv", "Gemm"):
    CASES[f"{_name}, opset 23"], OPSETS[f"{_name}, opset 23"] = CASES[_name], 23

_JSEP = ("dawn-jsep", "firefox-jsep")
WRONG_IN_FP32_TOO = {
    "MatMul, vector": _JSEP,  # It is refused.
    "LayerNormalization": _JSEP,  # The variance is a difference of two fp32 means, which an offset of 100 spoils.
    # On lavapipe, Dawn's flash attention is 4e-2 off in either precision.
    **dict.fromkeys((f"com.microsoft.{kind}Attention" for kind in ("", "MultiHead", "GroupQuery")), ("dawn",)),
}
"""The runtimes on which a case says nothing about fp16."""
