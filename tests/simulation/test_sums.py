"""Sums that are repeated in steps, against the same steps in numpy."""

import numpy as np
import onnxruntime
import pytest

from onnx_fp16.errors import RunError
from onnx_fp16.simulation.rounding import simulate
from onnx_fp16.targets import target_for
from tests.kit import normal, parse, run


def half(*shape, offset=0.0, seed=0):
    return (normal(*shape, seed=seed) + offset).astype(np.float16)


def simulated(body, target="webgpu", opset=17, **feed):
    inputs = ", ".join(f"float16[{','.join('?' * array.ndim)}] {name}" for name, array in feed.items())
    model = simulate(parse(f"({inputs}) => (float16[] y) {{ {body} }}", opset), target_for(target, "float16"))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"]).run(None, feed)[0]


def exact(body, opset=17, **feed):
    inputs = ", ".join(f"float[{','.join('?' * array.ndim)}] {name}" for name, array in feed.items())
    return run(
        parse(f"({inputs}) => (float[] y) {{ {body} }}", opset), {n: a.astype(np.float32) for n, a in feed.items()}
    )[0]


def in_steps(a, b, depth=1):
    a, b, total = a.astype(np.float32), b.astype(np.float32), np.float32(0)
    for at in range(0, a.shape[-1], depth):
        total = (total + a[..., at : at + depth] @ b[..., at : at + depth, :]).astype(np.float16).astype(np.float32)
    return total


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("target", "depth"), [("webgpu", 1), ("arm64", 1), ("tensorrt", 8)])
@pytest.mark.parametrize("opset", [9, 17])
def test_a_small_product_is_stepped_whole(target, depth, opset):
    a, b = half(2, 5, 301, offset=1), half(301, 7, offset=1)
    assert np.mean(simulated("y = MatMul(a, b)", target, opset, a=a, b=b) == in_steps(a, b, depth)) > 0.97


@pytest.mark.parametrize(
    ("body", "shapes"),
    [
        ("y = MatMul(a, b)", [(4096,), (4096,)]),
        ("y = Gemm<transA=1, transB=1>(a, b)", [(4096, 2), (3, 4096)]),
        ('y = Einsum<equation="...kl,jlk->...j">(a, b)', [(2, 64, 64), (3, 64, 64)]),
        ('y = Einsum<equation="bki,bkj">(a, b)', [(64, 64, 2), (64, 64, 3)]),
        ("y = Conv<kernel_shape=[2,2], group=2>(a, b)", [(1, 2048, 3, 3), (4, 1024, 2, 2)]),
        ("y = ConvTranspose<kernel_shape=[2], strides=[2]>(a, b)", [(1, 4096, 3), (4096, 2, 2)]),
        ("k = Constant<value_ints=[0, 2]>() y = ReduceSum(a, k)", [(64, 3, 64)]),
        ("y = ReduceSumSquare<axes=[1], keepdims=0>(a)", [(2, 4096)]),
    ],
)
def test_4096_ones_make_2048(body, shapes):
    feed = {name: np.ones(shape, np.float16) for name, shape in zip("ab", shapes, strict=False)}
    np.testing.assert_array_equal(simulated(body, **feed), exact(body, **feed) / 2)


@pytest.mark.parametrize("body", ["y = GlobalAveragePool(a)", "y = AveragePool<kernel_shape=[64,64]>(a)"])
def test_a_pool_stalls_too(body):
    assert simulated(body, a=np.ones((1, 2, 64, 64), np.float16)).ravel().tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    "settings",
    ["pads=[2,0,1,3], strides=[2,1], dilations=[1,2]", 'auto_pad="SAME_UPPER", strides=[2,2]', 'auto_pad="SAME_LOWER", strides=[2,2]'],
)  # fmt: skip
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_each_position_of_a_convolution_is_stepped_on_its_own_window(op, settings):
    """Only one pixel is not zero, so the sum stalls at just the positions that read it."""
    image = np.zeros((1, 4096, 5, 6), np.float16)
    image[..., 2, 3] = 1
    feed = {"a": image, "b": np.ones((1, 4096, 3, 2) if op == "Conv" else (4096, 1, 3, 2), np.float16)}
    body = f"y = {op}<kernel_shape=[3,2], {settings}>(a, b)"
    if op == "ConvTranspose":  # Too large to be stepped whole, so it is stepped where it is largest.
        feed = {"a": image[:, :, 1:4, 2:5], "b": feed["b"]}
    np.testing.assert_allclose(simulated(body, **feed), exact(body, **feed) / 2, atol=100)


@pytest.mark.parametrize("offset", [0, 1], ids=["mixed signs", "like terms"])
def test_a_large_product_gets_errors_of_the_size_that_the_steps_give(offset):
    a, b = half(200, 1024, offset=offset), half(1024, 96, offset=offset) / np.float16(16)
    expected = exact("y = MatMul(a, b)", a=a, b=b)
    assert 0.9 < error(simulated("y = MatMul(a, b)", a=a, b=b), expected) / error(in_steps(a, b), expected) < 1.5


def test_one_row_with_an_offset_is_found_among_many():
    a, weights = half(5000, 256), np.abs(half(128, 32))
    a[3217] += np.float16(200)
    b = np.concatenate([weights, -weights])
    np.testing.assert_array_equal(simulated("y = MatMul(a, b)", a=a, b=b)[3217], in_steps(a[3217:3218], b)[0])


@pytest.mark.parametrize("shapes", [[(0, 8), (8, 3)], [(2, 0), (0, 3)]])
def test_an_empty_product_runs(shapes):
    a, b = (np.zeros(shape, np.float16) for shape in shapes)
    np.testing.assert_array_equal(simulated("y = MatMul(a, b)", a=a, b=b), a @ b)


@pytest.mark.parametrize("shape", [(1, 2, -1, 4), (1, -1, 8)])
def test_fused_attention_over_like_values_stalls(shape):
    body = "y = Attention(a, b, c)" if len(shape) == 4 else "y = Attention<q_num_heads=2, kv_num_heads=2>(a, b, c)"
    feed = {"a": np.zeros(24), "b": np.zeros(8 * 8192), "c": np.ones(8 * 8192)}
    feed = {name: array.astype(np.float16).reshape(shape) for name, array in feed.items()}
    np.testing.assert_allclose(simulated(body, "arm64", 23, **feed), 0.25, atol=0.01)


def test_a_sum_that_cannot_be_laid_out_is_not_passed_over():
    with pytest.raises(RunError, match="not a product of two operands"):
        simulated('y = Einsum<equation="ij->i">(a)', a=half(2, 8))
