"""Lists, the types of inputs and outputs, and how weights are stored."""

import itertools

import numpy as np
import pytest

from onnx_fp16 import ConversionWarning, InputError, VerificationError
from onnx_fp16.testing import assert_no_fp32_weights
from tests.kit import FLOAT, HALF, OLD_RUNTIME, dense, matrix, nodes, normal, parse, runs_in, stored

DECODER = parse(
    """(float[N,48] x, float[P,48] "past_key_values.0") => (float[N,48] logits, float[?,48] "present.0") {
        logits = MatMul(x, w)
        "present.0" = Concat<axis=0>("past_key_values.0", logits)
    }""",
    w=matrix(),
)

BAGS = parse(
    """(int64[B,L] ids, int64[B,L] tags, float[B,L,1] mask, int64[K] flat, int64[K,1] bag) => (float[B,8] y) {
        rows = Gather(items, ids)
        weighted = Mul(rows, mask)
        total = ReduceSum<keepdims=0>(weighted, one)
        others = Gather(labels, tags)
        kept = Sign(mask)
        counted = Mul(others, kept)
        sum = ReduceSum<keepdims=0>(counted, one)
        count = ReduceSum<keepdims=0>(kept, one)
        some = Max(count, tiny)
        mean = Div(sum, some)
        shape = Shape(total)
        zeros = ConstantOfShape(shape)
        ragged = Gather(items, flat)
        scattered = ScatterND<reduction="add">(zeros, bag, ragged)
        all = Concat<axis=1>(total, mean, scattered)
        y = MatMul(all, head)
    }""",
    items=normal(500, 16) + 2,
    labels=normal(300, 16, seed=1),
    head=matrix(48, 8),
    one=[1],
    tiny=1e-9,
)
_RNG = np.random.default_rng(0)
BAGS_FEED = {
    "ids": _RNG.integers(0, 500, (3, 3000)),
    "tags": _RNG.integers(0, 300, (3, 3000)),
    "mask": (_RNG.random((3, 3000, 1)) * [[[1]], [[0]], [[0.5]]]).astype(np.float32),
    "flat": _RNG.integers(0, 500, 3000),
    "bag": _RNG.integers(0, 2, (3000, 1)) * 2,
}


def interface(model):
    return [value.type.tensor_type.elem_type for value in (*model.graph.input, *model.graph.output)]


@pytest.mark.parametrize("settings", [{"op_block_list": ["tanh"]}, {"node_block_list": ["squ*"]}])
def test_a_blocked_node_stays_fp32_between_casts(convert, settings):
    model, report = convert(*dense(), **settings)
    assert runs_in(model, "MatMul") + runs_in(model, "Tanh") == ["float16", "float16", "float"]
    assert [(kept.node, kept.rule) for kept in report.kept_fp32] == [("squash", "blocked")]
    assert report.casts_added == 4


def test_a_blocked_node_keeps_its_weights_and_the_shares_say_so(convert):
    model, report = convert(*dense(), node_block_list=["second"])
    assert np.array_equal(stored(model)["v"], matrix(seed=2))
    assert (report.fp32_weights, report.fp16_weight_share, report.fp16_flop_share) == (["v"], 0.5, 0.5)


def test_a_weight_that_a_rule_keeps_is_stored_in_fp16_and_counted_apart(convert):
    source = parse(
        "(float[48,48] x) => (float[48,48] y) { h = MatMul(x, w) y = Mean(h, v) }", w=matrix(), v=matrix(seed=2)
    )
    _, report = convert(source)
    assert (report.fp16_weight_share, report.widened_weight_share) == (1.0, 0.5)


def test_an_allow_list_beats_the_rules_and_a_block_beats_it(convert):
    source = parse("(float[4,48] x) => (float[1,1] y) { a = Abs(x) [mean] y = ReduceMean(a) }")
    assert runs_in(convert(source, op_allow_list=["ReduceMean"])[0], "mean") == ["float16"]
    assert runs_in(convert(source, op_allow_list=["ReduceMean"], node_block_list=["mean"])[0], "mean") == ["float"]


@pytest.mark.parametrize(
    ("settings", "nearest"),
    [
        ({"op_block_list": ["MatMull"]}, "MatMul"),
        ({"node_allow_list": ["sqash"]}, "squash"),
        ({"half_io": ["yy"]}, "y"),
    ],
)
def test_an_entry_that_matches_nothing_warns_of_the_nearest(convert, settings, nearest):
    with pytest.warns(ConversionWarning, match=f"Did you mean '{nearest}'"):
        _, report = convert(*dense(), **settings)
    assert len(report.warnings) == 1


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [FLOAT, FLOAT, FLOAT, FLOAT]),
        ({"keep_io_types": False}, [HALF, HALF, HALF, HALF]),
        ({"half_io": ["past*"]}, [FLOAT, HALF, FLOAT, HALF]),
        ({"half_io": ["present*", "x"]}, [HALF, HALF, FLOAT, HALF]),
        ({"output_dtype": "float16"}, [FLOAT, FLOAT, HALF, FLOAT]),
        ({"output_dtype": "float32", "keep_io_types": False}, [HALF, HALF, FLOAT, HALF]),
    ],
)
def test_inputs_and_outputs_get_the_types_asked_for_and_a_cache_shares_one(convert, settings, expected):
    model, _ = convert(DECODER, **settings)
    assert interface(model) == expected
    assert len(nodes(model, "Cast")) == expected.count(FLOAT)


def test_a_weight_that_callers_may_feed_keeps_its_type_until_asked(convert):
    source = parse("(float[N,48] x, float[48,48] w) => (float[N,48] y) { y = MatMul(x, w) }", w=matrix())
    with pytest.warns(ConversionWarning, match="also inputs"):
        assert interface(convert(source)[0]) == [FLOAT] * 3
    with pytest.raises(VerificationError, match="'w' cannot be stored so: it is also an input"):
        convert(source, weights_precision="float16")
    # An old runtime's CPU provider crashes on loading an fp16 weight that is also an input.
    assert_no_fp32_weights(convert(source, half_io=["w"], verify=not OLD_RUNTIME)[0])


@pytest.mark.parametrize("scale", [2e5, 1e-9])
def test_strict_weights_are_shifted_and_never_clamped(convert, scale):
    source = parse(
        "(float[N,48] x) => (float[N,48] y) { h = MatMul(x, w) y = Mul(h, gain) }", w=matrix(), gain=normal(48) * scale
    )
    model, report = convert(source, weights_precision="float16", node_block_list=["h"], atol=1e-12)
    assert_no_fp32_weights(model)
    assert report.error < 1e-3


@pytest.mark.parametrize(
    ("fp16", "weights", "outputs"),
    list(itertools.product([True, False], ["float16", "float32"], ["float16", "float32"])),
)
def test_compute_weights_and_outputs_are_independent(convert, fp16, weights, outputs):
    model, report = convert(BAGS, BAGS_FEED, fp16=fp16, weights_precision=weights, output_dtype=outputs)
    assert report.error < 2e-3
    assert {values.dtype.name for values in stored(model).values() if values.size > 1} == {weights}
    assert interface(model)[-1] == {"float16": HALF, "float32": FLOAT}[outputs]
    assert runs_in(model, "MatMul") == ["float16" if fp16 else "float"]
    assert set(runs_in(model, "ReduceSum") + runs_in(model, "ScatterND")) == {"float"}
    assert [node.input[0] for node in nodes(model, "Gather")] == ["items", "labels", "items"]


def test_a_tolerance_for_no_output_is_bad_input(convert):
    with pytest.raises(InputError, match="no output matches 'yy'. Did you mean 'y'"):
        convert(*dense(), output_tolerances={"yy": 1e-5})


def test_an_operator_is_listed_in_any_letter_case_and_an_if_with_all_inside_it(convert):
    source = parse(
        """(float[N,48] x, bool yes) => (float[N,48] y) {
            t = Tanh(x)
            h = MatMul(t, w)
            [choice] y = If(yes) <then_branch = a () => (float[N,48] p) { [inner] p = MatMul(h, v) },
                                  else_branch = b () => (float[N,48] q) { q = Neg(h) }> }""",
        w=matrix(),
        v=matrix(seed=2),
    )
    model, _ = convert(source, verify=False, op_block_list=["TANH"], node_block_list=["choice"])
    assert runs_in(model, "Tanh") + runs_in(model, "inner") == ["float", "float"]
    assert (stored(model)["w"].dtype, stored(model)["v"].dtype) == (np.float16, np.float32)


def test_a_half_size_file_for_cpus_widens_only_the_rows_that_it_looks_up(convert):
    source = parse("(int64[N] ids) => (float[N,48] y) { y = Gather(table, ids) }", table=normal(500, 48))
    model, _ = convert(source, fp16=False, weights_precision="float16")
    assert ([node.op_type for node in nodes(model)], runs_in(model, "Gather")) == (["Gather", "Cast"], ["float16"])


@pytest.mark.parametrize("settings", [{"target": "webgpu"}, {"half_type": "bfloat16"}])
def test_onnxconverter_common_serves_only_float16_on_cuda(convert, settings):
    with pytest.raises(InputError, match="onnxconverter-common"):
        convert(*dense(), converter="onnxconverter-common", **settings)
