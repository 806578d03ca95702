import random

import numpy as np
import pytest

from onnx_fp16 import InputError
from onnx_fp16.testing import simulated_session
from tests.kit import normal, parse, run

ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
SQUARE = parse("(float16[1] x) => (float16[1] y) { s = Mul(x, x) y = Div(s, x) }")


def simulated(model, **feed):
    with simulated_session(model) as session:
        return session.run(None, feed)[0]


def half(body, x, opset=17, **values):
    axes = ",".join("?" * np.ndim(x))
    return simulated(parse(f"(float16[{axes}] x) => (float16[] y) {{ {body} }}", opset, **values), x=np.float16(x))


@pytest.mark.parametrize("seed", range(6))
def test_chains_of_arithmetic_agree_with_numpy_bit_for_bit(seed):
    draw = random.Random(seed)
    with np.errstate(all="ignore"):
        values = {"x": (normal(4000, seed=seed) * np.logspace(-8, 4.5, 4000)).astype(np.float16)}
        values["w"] = normal(4000, seed=seed + 50).astype(np.float16)
        lines = []
        for step in range(10):
            op, left, right = draw.choice(list(ARITHMETIC)), list(values)[-1], draw.choice(list(values)[:-1])
            values[f"v{step}"] = ARITHMETIC[op](values[left], values[right])
            lines.append(f"v{step} = {op}({left}, {right})")
        expected = np.sqrt(np.abs(values["v9"]))
    result = half(" ".join(lines) + " a = Abs(v9) y = Sqrt(a)", values["x"], w=values["w"])
    assert result.dtype == np.float16
    np.testing.assert_array_equal(result, expected)
    assert np.isfinite(expected).sum() > 100


def test_it_overflows_where_the_cpu_provider_does_not():
    assert run(SQUARE, {"x": np.float16([300])})[0] == 300
    assert simulated(SQUARE, x=np.float16([300])) == np.inf


def test_a_models_own_cast_is_kept():
    model = parse("(float[1] x) => (float[1] y) { h = Cast<to=10>(x) r = Sqrt(h) y = Cast<to=1>(r) }")
    assert simulated(model, x=np.float32([1e6])) == np.inf


@pytest.mark.parametrize(
    "body",
    [
        "y = If(yes) <then_branch = a () => (float16[1] p) { s = Mul(x, x) p = Div(s, x) }, else_branch = b () => (float16[1] q) { q = Neg(x) }>",
        """y = Loop(one, "", x) <body = b (int64 i, bool c, float16[1] v) => (bool d, float16[1] n) {
            d = Identity(c) s = Mul(v, v) n = Div(s, v) }>""",
        "all = SequenceConstruct(x, x) v = SequenceAt(all, one) s = Mul(v, v) y = Div(s, v)",
        "o = Optional(x) v = OptionalGetElement(o) s = Mul(v, v) y = Div(s, v)",
    ],
)
def test_it_rounds_in_subgraphs_and_after_containers(body):
    assert half(body, [300], yes=np.array(True), one=1) == np.inf


def test_it_rounds_after_an_operator_that_onnx_cannot_infer():
    text = "(float16[1] x) => (float16[1] y) { g = com.microsoft.Gelu(x) s = Mul(g, g) y = Div(s, g) }"
    assert simulated(parse(text, domains=["com.microsoft"]), x=np.float16([300])) == np.inf


def test_a_value_of_unknown_type_is_refused_and_not_left_unrounded():
    text = "(float16[1] x) => (float16[1] y) { u = acme.Twist(x) y = Relu(u) }"
    with pytest.raises(InputError, match="type of 'u'.* is unknown"):
        simulated(parse(text, domains=["acme"]), x=np.float16([1]))


def test_products_accumulate_in_fp32():
    assert half("y = MatMul(x, x)", np.ones(4096)) == 4096


def test_softmax_and_layer_norm_are_fp32_inside():
    assert half("y = Softmax(x)", [500, 500]).tolist() == [0.5, 0.5]
    assert half("y = LayerNormalization(x, g)", [900, -900], g=np.float16([1, 1])).tolist() == [1, -1]


def test_the_result_of_pow_is_stored_in_fp16():
    assert half("p = Pow(x, two) y = Sqrt(p)", [300], two=np.float16(2)) == np.inf


@pytest.mark.parametrize("opset", [13, 18])
def test_reduce_mean_stores_its_sum_in_fp16(opset):
    assert half("y = ReduceMean(x)", np.full(768, 100), opset) == np.inf
    assert half("y = ReduceMean(x)", np.full(768, 10), opset) == 10


def test_sums_of_squares_store_the_squares_in_fp16():
    assert half("y = ReduceSumSquare(x)", np.full(10_000, 1e-4)) == 0


def test_a_norm_is_one_reduction_with_no_squares_in_fp16():
    assert half("y = ReduceL2(x)", np.full(64, 40)) == 320


def test_a_log_sum_exp_stores_its_sum_in_fp16():
    assert half("y = ReduceLogSumExp(x)", np.zeros(70_000)) == np.inf


@pytest.mark.parametrize("op", ["Elu", "Selu"])
def test_an_exponential_unit_loses_what_is_near_zero(op):
    assert half(f"y = {op}(x)", [-1e-4]) == 0


def test_a_sum_of_many_inputs_stores_each_partial_sum():
    assert half("n = Neg(x) y = Sum(x, x, n)", [40_000]) == np.inf


@pytest.mark.parametrize("axis", [1, -1])
def test_cumsum_keeps_its_running_sum_in_fp16(axis):
    assert half("y = CumSum(x, axis)", np.ones((2, 3000)), axis=axis)[:, -1].tolist() == [2048, 2048]
    assert half("y = CumSum<exclusive=1, reverse=1>(x, axis)", [[1, 2, 4]], axis=axis).tolist() == [[6, 4, 0]]


@pytest.mark.parametrize(("scale", "size", "expected"), [(1 / 8192, 8192, 0), (256, 1 / 256, np.inf), (1 / 64, 64, 2)])
def test_factors_beside_a_matmul_become_one_fp16_alpha(scale, size, expected):
    body = "a = Mul(x, s) b = Mul(s, x) y = MatMul(a, b)"
    assert half(body, [size, size], s=np.float16(scale)) == expected


def test_a_cumsum_along_a_computed_axis_is_refused_and_not_left_unrounded():
    model = parse("(float16[2,3] x, int64 axis) => (float16[2,3] y) { y = CumSum(x, axis) }")
    with pytest.raises(InputError, match="CumSum"):
        simulated(model, x=np.ones((2, 3), np.float16), axis=np.array(1))


def test_a_four_bit_product_is_run_without_the_noise_of_its_accuracy_level():
    def with_level(level):
        text = f"""(float[N,32] x) => (float[N,16] y) {{
            y = com.microsoft.MatMulNBits<K=32, N=16, bits=4, block_size=32, accuracy_level={level}>(x, codes, scales) }}"""
        codes = np.random.default_rng(0).integers(0, 256, (16, 1, 16)).astype(np.uint8)
        return parse(text, domains=["com.microsoft"], codes=codes, scales=np.abs(normal(16)))

    np.testing.assert_array_equal(*(simulated(with_level(level), x=normal(4, 32)) for level in (0, 4)))
