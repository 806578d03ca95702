"""Kinds of graph that other projects ship, and that a few samples do not show to be wrong."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper

from onnx_fp16 import OptimizationConfig, VerificationError, optimize, verify
from onnx_fp16.testing import assert_no_fp32_weights, simulated_session
from tests.kit import matrix, normal, parse, run, runs_in

pytestmark = pytest.mark.filterwarnings("ignore:Under half", "ignore:Noise stands in")


def simulated(model, feed):
    with simulated_session(model) as session:
        return session.run(None, feed)


def with_listed_weights(layers, listed):
    body = " ".join(f"h{at + 1} = MatMul(h{at}, w{at})" for at in range(layers))
    stored = {f"w{at}": matrix(8, 8, seed=at) for at in range(layers)}
    model = parse(f"(float[N,8] h0) => (float[N,8] h{layers}) {{ {body} }}", **stored)
    model.graph.input.extend(helper.make_tensor_value_info(f"w{at}", 1, [8, 8]) for at in range(listed))
    return model


def input_names(model):
    return [value.name for value in model.graph.input]


def test_weights_that_an_exporter_listed_leave_the_inputs(convert):
    source, feed = with_listed_weights(11, 10), {"h0": normal(4, 8)}
    model, report = convert(source, feed)
    assert (input_names(model), report.fp16_weight_share) == (["h0"], 1)
    assert "taken for weights" in " ".join(report.notes)
    assert verify(source, model, OptimizationConfig(provider="simulated"), samples=feed).verdict == "passed"


@pytest.mark.filterwarnings("ignore:.*also inputs")
@pytest.mark.parametrize("verifies", [True, False])
def test_one_that_is_fed_or_named_stays_an_input(convert, verifies):
    feed = {"h0": normal(4, 8), "w3": matrix(8, 8)}
    model, _ = convert(with_listed_weights(10, 10), feed, input_roles={"w5": "data"}, verify=verifies)
    assert input_names(model) == ["h0", "w3", "w5"]


@pytest.mark.filterwarnings("ignore:.*also inputs")
@pytest.mark.parametrize(("layers", "listed"), [(9, 9), (12, 10)])
def test_in_any_other_model_they_stay(convert, layers, listed):
    source = with_listed_weights(layers, listed)
    assert input_names(convert(source, verify=False)[0]) == input_names(source)


def test_an_older_plan_that_has_them_as_inputs_still_fits(convert, tmp_path):
    source, path = with_listed_weights(10, 10), tmp_path / "plan.json"
    first, _ = convert(source, verify=False, save_plan=path)
    listed = "".join(f', "input w{at} tensor(float) [8,8]"' for at in range(10))
    text = json.dumps(json.loads(path.read_text())).replace('tensor(float) [?,8]"', f'tensor(float) [?,8]"{listed}', 1)
    assert "input w9" in text
    path.write_text(text)
    assert convert(source, verify=False, plan=path)[0] == first


FILTERS = {
    "a cascade of Convs": "low = Conv<strides=[2]>(x, smooth) bands = Conv(low, bank) z = Neg(bands)",
    "a product from the left": "frames = Reshape(x, shape) z = MatMul(square, frames)",
}


@pytest.mark.parametrize("filters", FILTERS.values(), ids=list(FILTERS))
def test_a_front_end_stays_in_fp32_whatever_its_operators(convert, filters):
    text = f"""(float[1,1,256] x) => (float[1,4,T] y) {{ {filters}
        power = Mul(z, z) size = Sqrt(power) moved = Identity(size) again = Mul(moved, moved) guarded = Add(again, tiny)
        level = Log(guarded) [layer] y = Conv(level, kernel) }}"""
    stored = {"smooth": normal(1, 1, 8), "bank": normal(16, 1, 8), "square": normal(16, 16), "shape": [1, 16, 16]}
    used = {name: values for name, values in stored.items() if name in filters}
    _, report = convert(parse(text, tiny=1e-10, kernel=normal(4, 16, 1), **used), verify=False)
    assert {node.op for node in report.kept_fp32 if node.rule == "front end"} & {"Conv", "MatMul"}
    assert "layer" not in [node.node for node in report.kept_fp32] and report.split_products


def test_filters_after_a_learned_layer_are_no_front_end(convert):
    text = """(float[N,48] x) => (float[N,48] y) {
        h = MatMul(x, w) t = Tanh(h) z = MatMul(t, w) power = Mul(z, z) level = Log(power) y = MatMul(level, w) }"""
    assert runs_in(convert(parse(text, w=matrix()), verify=False)[0], "MatMul")[0] == "float16"


def test_coordinates_that_are_refined_stay_right_on_a_wider_image(convert):
    text = """(float[1,1,2,W] image, float[1,1,2,W] columns, float scale) => (float[1,1,2,W] seen, float[1,1,2,W] place) {
        first = Conv(image, kernel) moved = Add(columns, first) scaled = Mul(moved, scale) across = Sub(scaled, one)
        down = Mul(columns, zero) both = Concat<axis=1>(across, down) grid = Transpose<perm=[0,2,3,1]>(both)
        seen = GridSample<align_corners=1>(image, grid) second = Conv(seen, kernel) place = Add(moved, second) }"""
    source = parse(text, kernel=np.full((1, 1, 1, 1), 0.1, np.float32), one=1.0, zero=0.0)
    model, _ = convert(source, verify=False)
    columns = np.tile(np.arange(3000, dtype=np.float32), (1, 1, 2, 1))
    feed = {"image": normal(1, 1, 2, 3000), "columns": columns, "scale": np.array(2 / 2999, np.float32)}
    assert runs_in(model, "Conv") == ["float16"] * 2
    for ours, theirs in zip(simulated(model, feed), run(source, feed), strict=True):
        assert np.abs(ours - theirs).max() < 0.02


def energies(references):
    text = """(int64[A] species, float[N,A,48] x) => (float[N] y) {
        learned = MatMul(x, w) own = Gather(table, species) each = Add(learned, own) y = ReduceSum<keepdims=0>(each, axes) }"""
    return parse(text, w=matrix(48, 1), table=[[each] for each in references], axes=[1, 2])


def test_a_table_of_offsets_keeps_its_digits_in_fp16_parts(convert):
    source, feed = energies([-13.61, -1029.86, -2042.61]), {"species": np.arange(9) % 3, "x": normal(4, 9, 48)}
    model, _ = convert(source, verify=False)
    assert_no_fp32_weights(model)
    assert np.abs(simulated(model, feed)[0] - run(source, feed)[0]).max() < 0.01


def test_a_table_that_rounding_does_not_hurt_is_stored_as_any_other(convert):
    assert runs_in(convert(energies([0.3, -0.7, 1.1]), verify=False)[0], "Gather") == ["float16"]


@pytest.mark.parametrize("order", ["float low, float high", "float high, float low"])
def test_scalars_are_drawn_from_what_they_are_compared_with(convert, order):
    text = f"""(float[N,48] x, {order}) => (float[N,48] y) {{
        above = GreaterOrEqual(hertz, low) below = LessOrEqual(hertz, high) inside = And(above, below)
        scores = MatMul(x, w) masked = Where(inside, scores, never) y = Softmax(masked) }}"""
    hertz = np.geomspace(50, 2000, 48, dtype=np.float32)
    assert convert(parse(text, w=matrix(), hertz=hertz, never=-np.inf))[1].verdict == "passed"


@pytest.mark.parametrize(("bias", "shows"), [(9.0, False), (0.0, True), (-6.0, True)])
def test_synthetic_samples_that_saturate_an_output_show_nothing(tmp_path, bias, shows):
    text = "(float[N,48] x) => (float[N,1] y) { z = Gemm(x, w, b) y = Sigmoid(z) }"
    source, config = parse(text, w=matrix(48, 1) / 9, b=[bias]), OptimizationConfig(provider="simulated")
    if shows:
        assert optimize(source, tmp_path / "out.onnx", config).verdict == "passed"
        return
    with pytest.raises(VerificationError, match="Nothing was shown of 'y'"):
        optimize(source, tmp_path / "out.onnx", config)


def test_a_blocked_node_stays_blocked_when_the_opset_makes_three_of_it(convert):
    text = "(float[2,3,8] x) => (float[2,3,8] y) { a = MatMul(x, w) p = Softmax<axis=1>(a) y = MatMul(p, w) }"
    model, _ = convert(parse(text, 12, w=matrix(8, 8)), verify=False, op_block_list=["Softmax"], opset=17)
    onnx.checker.check_model(model)
    assert (runs_in(model, "Softmax"), runs_in(model, "MatMul")) == (["float"], ["float16"] * 2)
