"""The simulation rounds inside fused operators where CUDA does, whoever converted the model."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from onnx_fp16 import InputError, OptimizationConfig, VerificationError, verify
from onnx_fp16.graph import edit, walk
from onnx_fp16.targets import CUDA
from onnx_fp16.testing import simulated_session
from tests.kit import FLOAT, HALF, matrix, normal, run, save

SIMULATED = OptimizationConfig(provider="simulated")
BATCH, LENGTH, PAST, HEADS, WIDTH = 2, 5, 3, 2, 32
SIZE = WIDTH // HEADS


class Case:
    """One node, whose inputs are all fed. None is an input that is left out."""

    def __init__(self, op, *inputs, outputs=("y",), domain="com.microsoft", opset=17, **attributes):
        names = [f"in{at}" if values is not None else "" for at, values in enumerate(inputs)]
        self.node, self.opset = helper.make_node(op, names, outputs, domain=domain, **attributes), opset
        given = {name: np.asarray(values) for name, values in zip(names, inputs, strict=True) if name}
        self.feed = {name: halved(v).astype(np.float32) if v.dtype.kind == "f" else v for name, v in given.items()}
        self.half_feed = {name: halved(v) if v.dtype.kind == "f" else v for name, v in self.feed.items()}

    def model(self, precision):
        elements = {name: numpy_helper.from_array(values).data_type for name, values in self.feed.items()}
        inputs = [
            helper.make_tensor_value_info(name, precision if element == FLOAT else element, self.feed[name].shape)
            for name, element in elements.items()
        ]
        outputs = [
            helper.make_tensor_value_info(name, onnx.TensorProto.INT32 if name == "count" else precision, None)
            for name in self.node.output
            if name
        ]
        imports = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        graph = helper.make_graph([self.node], "one", inputs, outputs)
        return helper.make_model(graph, opset_imports=imports, ir_version=10)

    def exact(self):
        return run(self.model(FLOAT), self.feed)

    def simulated(self):
        with simulated_session(self.model(HALF)) as session:
            return session.run(None, self.half_feed)


def halved(values):
    return values.astype(np.float16)


def tokens(seed=0, width=WIDTH, length=LENGTH, scale=1.0):
    return normal(BATCH, length, width, seed=seed, scale=scale)


def cache(seed, heads=HEADS, length=PAST):
    return normal(BATCH, heads, length, SIZE, seed=seed)


def ints(*values):
    return np.array(values, np.int32)


def padding(length=LENGTH):
    return (np.arange(length) < np.array([[length], [length - 2]])).astype(np.int32)


def packed(*rest, scale=1.0, **options):
    weights = matrix(WIDTH, 3 * WIDTH)
    return Case("Attention", tokens(scale=scale), weights, normal(3 * WIDTH), *rest, num_heads=HEADS, **options)


def separate(*rest, scale=1.0, **options):
    operands = tokens(1, scale=scale), tokens(2, scale=scale), tokens(3)
    return Case("MultiHeadAttention", *operands, *rest, num_heads=HEADS, **options)


def grouped(*rest, past=0, scale=1.0, length=LENGTH, **options):
    operands = tokens(1, WIDTH, length, scale), tokens(2, SIZE, length, scale), tokens(3, SIZE, length)
    caches = [cache(seed, 1, past) if past else None for seed in (4, 5)]
    lengths = ints(*[past + length - 1] * BATCH), ints(past + length)
    options |= {"num_heads": HEADS, "kv_num_heads": 1, "outputs": ("y", "keys", "values")}
    return Case("GroupQueryAttention", *operands, *caches, *lengths, *rest, **options)


def embedding(scale=1.0, outputs=("y", "count")):
    ids = np.arange(BATCH * LENGTH, dtype=np.int32).reshape(BATCH, LENGTH)
    tables = [normal(rows, WIDTH, scale=scale) for rows in (12, 8, 2)]
    parameters = normal(WIDTH), normal(WIDTH, seed=1)
    return Case("EmbedLayerNormalization", ids, ids % 2, *tables, *parameters, padding(), outputs=outputs)


def skip(op, first, second, **options):
    return Case(op, first, second, np.ones(WIDTH, np.float32), **options)


BIAS = normal(1, HEADS, LENGTH, LENGTH)
ANGLES = np.outer(np.arange(16), np.linspace(0.1, 1, SIZE // 2))
VECTORS = [normal(WIDTH, seed=seed) for seed in range(3)]
WITH_SUM = {"outputs": ("y", "", "", "sum")}
SKIPS = ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"]

HEALTHY = {
    "attention": packed(),
    "attention, bias": packed(None, None, BIAS),
    "attention, lengths": packed(ints(5, 3)),
    "attention, ends and starts": packed(ints(5, 4, 0, 1)),
    "attention, mask and bias": packed(padding(), None, BIAS),
    "attention, causal, first step": packed(padding(), unidirectional=1, outputs=("y", "present")),
    "attention, causal, no mask": packed(unidirectional=1, outputs=("y", "present")),
    "attention, cache": packed(
        padding(PAST + LENGTH), np.stack([cache(1), cache(2)]), unidirectional=1, outputs=("y", "present")
    ),
    "attention, narrow values": Case(
        "Attention", tokens(), matrix(WIDTH, 80), normal(80), num_heads=HEADS, qkv_hidden_sizes=[32, 32, 16]
    ),
    "multi-head": separate(),
    "multi-head, biases and mask": separate(normal(3 * WIDTH), padding(), BIAS),
    "multi-head, cache": separate(None, None, None, cache(1), cache(2), unidirectional=1, outputs=("y", "k", "v")),
    "multi-head, split keys": Case("MultiHeadAttention", tokens(), cache(1), cache(2), num_heads=HEADS),
    "multi-head, split keys, bias": Case(
        "MultiHeadAttention", tokens(), cache(1), cache(2), normal(3 * WIDTH), num_heads=HEADS
    ),
    "grouped": grouped(),
    "grouped, cache": grouped(past=PAST, length=1),
    "grouped, rotary": grouped(np.cos(ANGLES), np.sin(ANGLES), past=PAST, length=1, do_rotary=1),
    "grouped, bias": grouped(None, None, None, BIAS),
    "grouped, window and cap": grouped(local_window_size=2, softcap=2.0),
    "skip": Case(SKIPS[0], tokens(), tokens(1), *VECTORS, **WITH_SUM),
    "skip, no beta": Case(SKIPS[0], tokens(), tokens(1)[:1], VECTORS[0], None, VECTORS[2], opset=11),
    "skip rms": Case(SKIPS[1], tokens(), tokens(1), *VECTORS[:2], **WITH_SUM),
    "embedding": embedding(),
    "embedding, sum": embedding(outputs=("y", "count", "sum")),
    "bias gelu": Case("BiasGelu", tokens(), VECTORS[0]),
    "fast gelu": Case("FastGelu", tokens(), VECTORS[0]),
    "fast gelu, no bias": Case("FastGelu", tokens()),
}

OVERFLOWING = {
    "attention scores": packed(scale=400),
    "attention scores, with a mask": packed(padding(), scale=400),
    "attention scores, with a cache": packed(None, np.stack([cache(1), cache(2)]), scale=400, outputs=("y", "kv")),
    "multi-head scores": separate(scale=400),
    "grouped scores": grouped(scale=400),
    "skip sum": skip(SKIPS[0], 4e4 + tokens(scale=1e3), 4e4 + tokens(1, scale=1e3)),
    "skip statistics": skip(SKIPS[0], tokens(scale=400), tokens(1)),
    "skip rms statistics": skip(SKIPS[1], tokens(scale=400), tokens(1)),
    "embedding statistics": embedding(scale=400),
}


@pytest.mark.parametrize("case", HEALTHY.values(), ids=HEALTHY)
def test_simulated_kernel_computes_what_the_operator_does(case):
    for simulated, exact in zip(case.simulated(), case.exact(), strict=True):
        assert simulated.shape == exact.shape
        assert np.linalg.norm(simulated - exact) <= 3e-3 * np.linalg.norm(exact)


@pytest.mark.parametrize("name", ["attention", "attention, lengths", "multi-head, split keys", "grouped", "embedding"])
def test_next_layer_still_sees_the_width_of_a_simulated_kernel(name):
    case = HEALTHY[name]
    model = case.model(HALF)
    model.graph.initializer.append(numpy_helper.from_array(np.eye(WIDTH, dtype=np.float16), "identity"))
    model.graph.node.append(helper.make_node("MatMul", ["y", "identity"], ["next"]))
    model.graph.output[0].name = "next"
    with simulated_session(model) as session:
        np.testing.assert_allclose(session.run(None, case.half_feed)[0], case.exact()[0], atol=2e-2)


@pytest.mark.parametrize("case", OVERFLOWING.values(), ids=OVERFLOWING)
def test_overflow_inside_a_kernel_fails_though_inputs_and_outputs_fit(case):
    assert all(np.abs(values).max() < 65504 for values in (*case.feed.values(), *case.exact()))
    with pytest.raises(VerificationError) as failure:
        verify(case.model(FLOAT), case.model(HALF), SIMULATED, samples=[case.feed])
    assert failure.value.report.outputs, "it must fail by its numbers, not by refusing to run"


def test_command_fails_another_converters_attention_only_where_scores_overflow(cli, tmp_path):
    for scale, status in ((1, 0), (400, 1)):
        case = packed(padding(), scale=scale)
        models = [save(case.model(precision), tmp_path / f"{precision}.onnx") for precision in (FLOAT, HALF)]
        np.savez(tmp_path / "feed.npz", **case.feed)
        assert cli("verify", *models, "--samples", tmp_path / "feed.npz", "--provider", "simulated")[0] == status


def two_keys(op, **options):
    """One query, whose scores are 4096 and 4097. fp16 holds both as 4096; the values are 0 and 1."""
    query, keys, values = np.zeros((3, 1, 2, SIZE), np.float32)
    query[..., :2], keys[..., 0], keys[0, 1, 1], values[0, 1] = (64, 1), 64, 1, 1
    return Case(op, query, keys, values, scale=1.0, **options)


def test_scores_are_rounded_before_the_softmax():
    case = two_keys("MultiHeadAttention", num_heads=1)
    np.testing.assert_allclose(case.exact()[0], 0.731, atol=1e-3)
    np.testing.assert_array_equal(case.simulated()[0], 0.5)


def test_grouped_scores_are_rounded_before_the_softmax():
    rest = None, None, ints(1), ints(2)
    options = {"num_heads": 1, "kv_num_heads": 1, "scale": 1.0, "outputs": ("y", "k", "v")}
    case = Case("GroupQueryAttention", *two_keys("").feed.values(), *rest, **options)
    np.testing.assert_allclose(case.exact()[0][0, 1], 0.731, atol=1e-3)
    np.testing.assert_array_equal(case.simulated()[0][0, 1], 0.5)


def test_standard_attention_keeps_its_scores_in_fp32():
    options = {"domain": "", "opset": 23, "q_num_heads": 1, "kv_num_heads": 1}
    np.testing.assert_allclose(two_keys("Attention", **options).simulated()[0], 0.731, atol=1e-3)
    large = Case("Attention", tokens(1, scale=400), tokens(2, scale=400), tokens(3), **options)
    np.testing.assert_allclose(large.simulated()[0], large.exact()[0], atol=2e-3)


@pytest.mark.parametrize("mask", [None, padding()], ids=["no mask", "mask"])
def test_projection_is_stored_before_its_bias_is_added(mask):
    weights, bias = np.zeros((2, 3 * SIZE)), np.zeros(3 * SIZE)
    weights[:, 2 * SIZE :], bias[2 * SIZE :] = 1, -4096
    case = Case("Attention", np.tile([4096.0, 1.0], (BATCH, LENGTH, 1)), weights, bias, mask, num_heads=1)
    np.testing.assert_allclose(case.exact()[0], 1, atol=1e-5)
    np.testing.assert_array_equal(case.simulated()[0], 0)


@pytest.mark.parametrize("op", ["BiasGelu", "FastGelu"])
def test_gelu_gets_its_sum_in_fp16(op):
    case = Case(op, np.full((1, 1, 8), -3.0), np.full(8, 9e-4))  # The sum is -3 in fp16.
    (at_three,) = Case(op, np.full((1, 1, 8), -3.0), np.zeros(8)).exact()
    assert not np.array_equal(halved(case.exact()[0]), halved(at_three))
    np.testing.assert_array_equal(case.simulated()[0], halved(at_three))


def test_variance_cancels_in_fp16_when_the_mean_is_large():
    case = skip(SKIPS[0], tokens(), np.full((BATCH, LENGTH, WIDTH), 100.0))
    assert not np.allclose(case.simulated()[0], case.exact()[0], atol=0.3)


@pytest.mark.parametrize("op", SKIPS)
def test_tiny_epsilon_does_not_guard_a_row_of_zeros(op):
    zeros = np.zeros((1, 1, WIDTH))
    assert np.isnan(skip(op, zeros, zeros, epsilon=1e-12).simulated()[0]).all()
    np.testing.assert_array_equal(skip(op, zeros, zeros, epsilon=1e-5).simulated()[0], 0)


def test_form_that_cannot_be_simulated_is_refused_by_name():
    case = Case("MultiHeadAttention", normal(BATCH, LENGTH, HEADS, 3, SIZE), num_heads=HEADS, name="odd")
    with pytest.raises(InputError, match="'odd' cannot be simulated"):
        case.simulated()


@pytest.mark.parametrize(
    ("case", "peak"),
    [(two_keys("MultiHeadAttention", num_heads=1), 4097), (skip(SKIPS[1], *np.full((2, 1, 1, WIDTH), 150.0)), 9e4)],
    ids=["scores", "mean square"],
)
def test_inner_values_show_the_range_inside_an_fp32_node(case, peak):
    model = case.model(FLOAT)
    build = edit.Builder(model)
    model.graph.output.extend(
        helper.make_tensor_value_info(name, FLOAT, None)
        for name in CUDA.inner_values[walk.op(case.node)](build, case.node)
    )
    model.graph.node.extend(build.take())
    assert max(values.max() for values in run(model, case.feed)[1:]) == pytest.approx(peak)
