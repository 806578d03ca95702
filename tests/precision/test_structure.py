"""Each graph holds a trap for a converter, and a MatMul on `w` that must end in fp16 all the same."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from onnx_fp16 import InputError
from onnx_fp16.testing import assert_no_fp32_weights
from tests.kit import matrix, nodes, normal, parse, run, runs_in, stored

X = {"x": normal(4, 48)}
FLAG = X | {"flag": np.array(False)}


def case(body, inputs="", outputs="float[?,?] y", feed=X, **options):
    return parse(f"(float[4,48] x{inputs}) => ({outputs}) {{ h = MatMul(x, w) {body} }}", w=matrix(), **options), feed


CASES = {
    "if with one name for two types": case(
        """y = If(flag) <then_branch = a () => (float[4,48] r) { t = Less(h, x) r = Where(t, h, x) },
                         else_branch = b () => (float[4,48] r) { t = MatMul(h, w) r = Mul(t, x) }>""",
        ", bool flag",
        feed=FLAG,
    ),
    "branch that returns its initializer": case(
        """g = If(flag) <then_branch = a () => (float[1] p) { p = Constant<value_floats=[3.0]>() },
                         else_branch = b () => (float[1] q) <float[1] q = {0.5}> {}>
           y = Mul(h, g)""",
        ", bool flag",
        feed=FLAG,
    ),
    "loop with a scan output": case(
        """y, all = Loop(three, "", h) <body = b (int64 i, bool c, float[4,48] s) => (bool d, float[4,48] n, float[4,48] o) {
            d = Identity(c) m = MatMul(s, w) n = Tanh(m) o = Sub(n, x) }>""",
        outputs="float[4,48] y, float[3,4,48] all",
        three=3,
    ),
    "scan": case(
        """last, y = Scan(start, h) <num_scan_inputs = 1, body = b (float[48] s, float[48] row) => (float[48] n, float[48] o) {
            m = MatMul(s, w) a = Add(m, row) n = Tanh(a) o = Neg(n) }>""",
        start=normal(48),
    ),
    "sequence map": case(
        """rows = SplitToSequence(h)
           y = SequenceMap(rows) <body = b (float[1,48] row) => (float[1,48] o) { o = MatMul(row, w) }>""",
        outputs="seq(float[1,48]) y",
    ),
    "optional": case("o = Optional(h) g = OptionalGetElement(o) y = MatMul(g, w)"),
    "sequence of maps": case(
        "p = Slice(h, zero, two, one) y = ai.onnx.ml.ZipMap<classlabels_int64s=[4,7]>(p)",
        outputs="seq(map(int64, float)) y",
        domains=["ai.onnx.ml"],
        zero=[0],
        one=[1],
        two=[2],
    ),
    "types in attributes": case(
        """s = Shape(h) z = ConstantOfShape(s) e = EyeLike<dtype=1>(h) n = RandomNormal<shape=[4,48]>()
           b = Greater(x, z) f = Cast<to=1>(b) l = CastLike(two, h) a = Sum(h, z, e, n, f) y = Mul(a, l)""",
        two=2,
    ),
    "scales shared with a factor": case(
        'r = Resize<mode="linear">(h, "", scales) y = MatMul(h, w) z = Mul(pair, scales)',
        ", float[2] pair",
        "float[4,48] y, float[?,?] r, float[2] z",
        X | {"pair": normal(2)},
        scales=[1.0, 1.1],
    ),
    "outputs that are stored, given or read again": case(
        "y = Relu(h)", outputs="float[4,48] h, float[4,48] y, float[4,48] x, float[2] big", big=[1e5, 2e5]
    ),
    "names that casts would like": case(
        "x_fp16 = Atan(h) h_fp32 = MatMul(x_fp16, w) y_fp16 = Neg(h_fp32) y = Abs(y_fp16)"
    ),
    "double": case("d = Cast<to=11>(h) e = Add(d, far) f = Sub(e, far) y = Cast<to=1>(f)", far=np.float64(1e9)),
    "contrib": case("g = com.microsoft.BiasGelu(h, b) y = MatMul(g, w)", domains=["com.microsoft"], b=normal(48)),
    "quantised": case("q = QuantizeLinear(x, step) d = DequantizeLinear(q, step) y = Add(h, d)", opset=13, step=0.0123),
    "opset 7": case("c = Clip<min=-1.0, max=3e38>(h) y = MatMul(c, w)", opset=7, ir=4),
    "empty tensors": case(
        "y = Concat<axis=0>(none, h, past)", ", float[P,48] past", feed=X | {"past": normal(0, 48)}, none=normal(0, 48)
    ),
}


@pytest.mark.parametrize("level", [0, 1])
@pytest.mark.parametrize("name", CASES)
def test_it_converts_to_a_valid_drop_in_and_then_to_itself(convert, name, level):
    source, feed = CASES[name]
    model, report = convert(source, feed, optimization_level=level)
    onnx.checker.check_model(model, full_check=True)
    assert report.error < 3e-3
    assert set(runs_in(model, "MatMul")) == {"float16"}
    assert stored(model)["w"].dtype == np.float16
    assert (model.graph.input, model.graph.output) == (source.graph.input, source.graph.output)
    assert (model.opset_import, model.ir_version) == (source.opset_import, source.ir_version)
    assert convert(model, verify=False, optimization_level=level)[0] == model


@pytest.mark.parametrize("name", CASES)
def test_onnxconverter_commons_conversion_is_mended_until_it_passes(convert, name):
    source, feed = CASES[name]
    model, report = convert(source, feed, converter="onnxconverter-common")
    onnx.checker.check_model(model, full_check=True)
    assert report.error < 3e-3
    assert set(runs_in(model, "MatMul")) == {"float16"}


@pytest.mark.parametrize("level", [0, 1])
def test_a_subgraph_reads_the_fp16_value_behind_blocked_identities(convert, level):
    source, feed = case(
        """a = Identity(h) b = Identity(a)
           y = If(flag) <then_branch = p () => (float[4,48] r) { r = Neg(b) },
                         else_branch = q () => (float[4,48] s) { s = MatMul(b, w) }>""",
        ", bool flag",
        feed=FLAG,
    )
    model, report = convert(source, feed, optimization_level=level, op_block_list=["Identity"])
    assert report.error < 3e-3
    assert runs_in(model, "MatMul") == ["float16"] * 2
    assert {node.input[0] for node in nodes(model, "MatMul")} == {"x_fp16", "h"}


@pytest.mark.parametrize("converter", ["native", "onnxconverter-common"])
def test_no_cast_is_made_for_a_shape_alone(convert, converter):
    source, feed = case("y = Exp(h) sides = Shape(y)", outputs="float[4,48] y, int64[2] sides")
    model, _ = convert(source, feed, converter=converter, op_block_list=["Exp"])
    assert nodes(model, "Shape")[0].input[0] not in {cast.output[0] for cast in nodes(model, "Cast")}


def test_onnxconverter_common_does_not_round_between_two_blocked_nodes(convert):
    source, feed = case("a = Mul(h, x) b = Exp(a) c = Log(b) y = Relu(c)", feed={"x": normal(4, 48, scale=2.5)})
    _, report = convert(source, feed, converter="onnxconverter-common", op_block_list=["Exp", "Log"], repair=False)
    assert report.error < 3e-3


@pytest.mark.parametrize("name", [name for name in CASES if name != "types in attributes"])
def test_blocking_every_node_at_level_0_gives_the_fp32_results_exactly(convert, name):
    source, feed = CASES[name]
    model, _ = convert(source, verify=False, optimization_level=0, node_block_list=["*"])
    np.testing.assert_equal(run(model, feed), run(source, feed))


def test_constant_nodes_are_converted_in_each_form(convert):
    source, feed = case(
        "a = Constant<value_float=0.5>() b = Constant<value_floats=[1.0]>() m = Mul(h, a) n = Add(m, b) y = Add(n, c)"
    )
    sparse = helper.make_sparse_tensor(
        numpy_helper.from_array(normal(3)), numpy_helper.from_array(np.int64([1, 5, 9])), [48]
    )
    source.graph.node.insert(0, helper.make_node("Constant", [], ["c"], sparse_value=sparse))
    model, _ = convert(source, feed, optimization_level=0)
    assert runs_in(model, "Constant") == ["float16"] * 3
    assert_no_fp32_weights(model)


def test_a_sparse_initializer_stays_sparse(convert):
    source, feed = case("y = Add(h, c)")
    values, places = numpy_helper.from_array(normal(3), "c"), numpy_helper.from_array(np.int64([1, 5, 9]))
    source.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [48]))
    model, _ = convert(source, feed)
    assert model.graph.sparse_initializer[0].values.data_type == onnx.TensorProto.FLOAT16


def test_the_inputs_that_ir_3_lists_for_its_weights_are_converted(convert):
    source, feed = case("y = Relu(h)", ", float[48,48] w", opset=8, ir=3)
    model, _ = convert(source, feed)
    onnx.checker.check_model(model, full_check=True)
    assert [value.type.tensor_type.elem_type for value in model.graph.input] == [1, 10]


def test_a_model_of_ml_operators_alone_imports_onnxs_own_only_for_casts(convert):
    text = "(float[N,2] x) => (float[N,2] y) { y = ai.onnx.ml.Scaler<offset=[1.0], scale=[2.0]>(x) }"
    source = parse(text, domains=["ai.onnx.ml"])
    del source.opset_import[0]
    assert convert(source)[0] == source
    model, _ = convert(source, keep_io_types=False)
    onnx.checker.check_model(model, full_check=True)
    assert len(nodes(model, "Cast")) == 2


def test_an_unknown_operator_stays_fp32_and_cannot_be_verified(convert):
    source, feed = case("u = acme.Twist(h, knob) y = MatMul(u, w)", domains=["acme"], knob=normal(3))
    with pytest.raises(InputError, match="does not know the operator acme.Twist.*--op-library.*--no-verify"):
        convert(source, feed)
    model, report = convert(source, verify=False)
    twist = nodes(model, "Twist")[0]
    assert (runs_in(model, "Cast")[1], stored(model)[twist.input[1]].dtype) == ("float", np.float32)
    assert runs_in(model, "MatMul") == ["float16", "float16"]
    assert [(kept.op, kept.rule) for kept in report.kept_fp32] == [("Twist", "unknown operator")]


def test_what_is_fp16_already_stays_and_the_rest_is_converted(convert):
    source, feed = case(
        "p = MatMul(cache, v) wide = Cast<to=1>(p) y = Add(h, wide) kept = Cast<to=10>(y)",
        ", float16[4,48] cache",
        "float[4,48] y, float16[4,48] kept",
        X | {"cache": normal(4, 48, seed=5).astype(np.float16)},
        v=matrix(seed=2).astype(np.float16),
    )
    model, _ = convert(source, feed)
    assert runs_in(model, "MatMul") + runs_in(model, "Add") == ["float16"] * 3
    assert len(nodes(model, "Cast")) == 2


def test_an_island_stays_without_the_list_that_made_it(convert):
    source, feed = case("[middle] m = MatMul(h, v) y = MatMul(m, w)", v=matrix(seed=2))
    once, _ = convert(source, feed, node_block_list=["middle"])
    assert runs_in(once, "MatMul") == ["float16", "float", "float16"]
    assert convert(once, feed)[0] == once
