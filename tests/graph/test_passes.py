import numpy as np
import pytest

from tests.kit import matrix, nodes, normal, parse, run, stored

FEED = {"x": normal(2, 48)}


@pytest.fixture
def optimised(convert):
    def optimise(text, feed=FEED, settings=None, **values):
        source = parse(text, **values)
        model, _ = convert(source, fp16=False, verify=False, **settings or {})
        for ours, theirs in zip(run(model, feed), run(source, feed), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
        return model

    return optimise


def ops(model):
    return [node.op_type for node in nodes(model)]


def test_constants_are_folded(optimised):
    model = optimised(
        "(float[N,48] x) => (float[N,48] y) { t = Transpose(w) s = Mul(t, two) y = MatMul(x, s) }", w=matrix(), two=2.0
    )
    assert ops(model) == ["MatMul"]
    assert np.array_equal(stored(model)["s"], matrix().T * 2)


def test_folding_never_inflates_the_file(optimised):
    text = """(float[N,48] x) => (float[N,48] y) {
        ones = ConstantOfShape<value=float[1] {1}>(size)
        tied = Transpose(w)
        a = MatMul(x, ones) b = MatMul(a, w) y = MatMul(b, tied)
    }"""
    assert ops(optimised(text, w=matrix(), size=[48, 48]))[:2] == ["ConstantOfShape", "Transpose"]


def test_an_epsilon_is_not_taken_for_zero(optimised):
    assert ops(optimised("(float[N,48] x) => (float[N,48] y) { a = Add(x, e) y = Abs(a) }", e=1e-12)) == ["Add", "Abs"]


def test_dead_and_duplicate_nodes_and_initializers_go(optimised):
    text = """(float[N,48] x) => (float[N,48] y) {
        same = Identity(x) a = MatMul(x, w) b = MatMul(same, twin) c = MatMul(x, near) unused = MatMul(x, spare)
        y = Sum(a, b, c)
    }"""
    near = matrix()
    near[-1, -1] += 1
    model = optimised(text, w=matrix(), twin=matrix(), near=near, spare=matrix(seed=3))
    assert (ops(model), sorted(stored(model))) == (["MatMul", "MatMul", "Sum"], ["near", "w"])


def test_two_random_nodes_stay_two(convert):
    text = "(float[2] x) => (float[2] y) { a = RandomNormalLike(x) b = RandomNormalLike(x) y = Sub(a, b) }"
    assert ops(convert(parse(text), fp16=False)[0]).count("RandomNormalLike") == 2


def test_only_static_sizes_are_stored(optimised):
    text = """(float[N,48] x) => (int64 y) {
        s = Shape(x) rows = Gather(s, zero) columns = Gather(s, one) y = Mul(rows, columns)
    }"""
    model = optimised(text, zero=0, one=1)
    assert (ops(model), stored(model)["columns"]) == (["Shape", "Gather", "Mul"], 48)


def test_the_default_of_an_input_is_no_constant(optimised):
    text = "(float[N,48] x, float gain) => (float[N,48] y) { g = Neg(gain) y = Mul(x, g) }"
    assert ops(optimised(text, FEED | {"gain": np.array(5, np.float32)}, gain=2.0)) == ["Neg", "Mul"]


@pytest.mark.parametrize(
    ("settings", "left"),
    [({}, ["Conv"]), ({"op_block_list": "batchnormalization"}, ["Conv", "BatchNormalization"])],
)
def test_batchnorm_folds_into_conv_unless_it_is_blocked(optimised, settings, left):
    text = """(float[1,4,6,6] x) => (float[1,8,4,4] y) {
        h = Conv(x, w, b) y = BatchNormalization<epsilon=0.01>(h, gamma, beta, mean, variance)
    }"""
    values = {name: normal(8, seed=seed) for seed, name in enumerate(["b", "gamma", "beta", "mean"])}
    model = optimised(
        text, {"x": normal(1, 4, 6, 6)}, settings, w=normal(8, 4, 3, 3), variance=normal(8) ** 2, **values
    )
    assert ops(model) == left


@pytest.mark.parametrize(
    ("step", "is_idle"),
    [
        ("Mul(one, x)", True),
        ("Div(x, one)", True),
        ("Slice(x, start, end, axis)", True),
        ("Div(one, x)", False),
        ("Add(x, zero)", False),
        ("Mul(x, nested_one)", False),
        ("Slice(x, start, end, axis, stride)", False),
        ("Slice(x, axis, end, axis)", False),
    ],
)
def test_only_a_step_that_changes_nothing_is_bypassed(optimised, step, is_idle):
    numbers = {"one": 1.0, "zero": 0.0, "nested_one": [[[1.0]]], "start": [0], "end": [2**63 - 1], "axis": [1]}
    rank = "A,B,C" if "nested" in step else "A,B"
    model = optimised(
        f"(float[N,48] x) => (float[{rank}] y) {{ h = {step}  y = Tanh(h) }}",
        settings={"optimization_level": 2},
        **numbers,
        stride=[2],
    )
    assert (ops(model) == ["Tanh"]) == is_idle


def test_rotary_angles_become_a_mul_which_tf32_does_not_round(optimised):
    text = """(float[B,T] x) => (float[B,8,T] y) {
        places = Unsqueeze(x, one) angles = MatMul(frequencies, places) y = Sin(angles) }"""
    assert ops(optimised(text, one=[1], frequencies=normal(1, 8, 1))) == ["Unsqueeze", "Mul", "Sin"]


@pytest.mark.parametrize("settings", [{"target": "webgpu"}, {"half_type": "bfloat16"}])
def test_level_2_adds_no_operator_for_a_browser_or_in_bfloat16(convert, settings):
    text = "(float[N,4,48] x) => (float[N,4,48] y) { h = MatMul(x, w) s = Add(h, x) y = LayerNormalization(s, gain, gain) }"
    source = parse(text, w=matrix(), gain=normal(48))
    for own, fuses in (({}, True), (settings, False)):
        model, _ = convert(source, optimization_level=2, verify=False, **own)
        assert any(node.domain for node in nodes(model)) == fuses
