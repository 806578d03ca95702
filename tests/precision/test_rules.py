"""What the static rules keep, with no model run, and that this is enough."""

import numpy as np
import pytest

from onnx_fp16 import OptimizationConfig, verify
from tests.kit import matrix, nodes, normal, parse, run, runs_in, stored

LOWEST = float(np.finfo(np.float32).min)
X = normal(4, 48)
SILENT = X * np.float32([[1], [0], [1e-3], [0.1]])


def case(body, x=X, kept="", outputs="float[?,?] y", **values):
    rows = ",".join(map(str, x.shape))
    model = parse(
        f"(float[{rows}] x) => ({outputs}) {{ h = MatMul(x, w) {body} }}", **{"opset": 13, "w": matrix(), **values}
    )
    return model, {"x": x}, kept.split()


CASES = {
    "root mean square": case(
        "p = Pow(h, two) m = ReduceMean<axes=[1]>(p) e = Add(m, eps) s = Sqrt(e) r = Reciprocal(s) n = Mul(h, r) y = MatMul(n, w)",
        X * 400,
        "Pow ReduceMean Add Sqrt Reciprocal Mul",
        two=2.0,
        eps=1e-6,
    ),
    "epsilon": case(
        "a = Abs(h) e = Max(a, eps) d = Div(h, e) y = MatMul(d, w)", SILENT * 100, "Abs Max Div", eps=1e-12
    ),
    "long sum": case(
        "a = Abs(h) s = ReduceSum(a, zero) d = Div(s, n) y = MatMul(d, w)",
        normal(3000, 48) * 50,
        "ReduceSum Div",
        zero=[0],
        n=3e3,
    ),
    "exponentials": case("e = Exp(h) s = ReduceSum(e, one) y = Log(s)", X * 8, "Exp ReduceSum Log", one=[1]),
    "log of softmax": case("p = Softmax(h) y = Log(p)", X * 8, "Softmax Log"),
    "size": case(
        "s = Shape(h) f = Cast<to=1>(s) t = Mul(f, third) c = Ceil(t) i = Cast<to=7>(c) y = Slice(h, zeros, i)",
        normal(6151, 48),
        "Cast Mul Ceil",
        third=1 / 3,
        zeros=[0, 0],
    ),
    "angles": case(
        "r = Range(zero, many, one) u = Unsqueeze(r, last) a = Mul(u, f) s = Sin(a) t = Transpose(h) y = MatMul(s, t)",
        kept="Range Unsqueeze Mul Sin",
        zero=0.0,
        many=900.0,
        one=1.0,
        last=[1],
        f=np.abs(normal(48)),
    ),
    "huge gain": case("y = Mul(h, gain)", X / 100, "Mul", gain=normal(48) * 2e5),
    "large gain that fits": case("y = Mul(h, gain)", X / 100, gain=np.float32([6e4, -2e4] * 24)),
    "tiny weights": case("y = MatMul(h, tiny)", X * 3000, "MatMul", tiny=matrix(seed=2) * 1e-7),
    "tiny bias": case("y = Add(h, tiny)", tiny=normal(48) * 1e-9),
    "far bound": case("y = Clip(h, zero, top)", zero=0.0, top=3e38),
    "scales that onnxruntime would fold": case(
        "a = Mul(h, s) t = Transpose(h) b = Mul(t, s) y = MatMul(a, b)", X * 2000, "Mul Transpose Mul", s=1 / 8192
    ),
    "dynamic quantisation": case(
        """q, step, zero = DynamicQuantizeLinear(h) p = MatMulInteger(q, codes, zero) f = Cast<to=1>(p)
           s = Mul(step, unit) r = Mul(f, s) y = MatMul(r, w)""",
        kept="DynamicQuantizeLinear Cast Mul Mul",
        codes=np.full((48, 48), 127, np.int8),
        unit=1e-3,
    ),
    "no kernel": case("a = Atan(h) y = MatMul(a, w)", kept="Atan"),
    "between two regions": case("a = Atan(h) n = Neg(a) b = Atan(n) y = MatMul(b, w)", kept="Atan Neg Atan"),
    "running total": case(
        """y = Loop(many, "", h) <body = b (int64 i, bool c, float[4,48] s) => (bool d, float[4,48] n) {
            d = Identity(c) n = Add(s, h) }>""",
        kept="Add Loop",
        many=3000,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_rules_alone_keep_what_is_needed_and_no_more(convert, name):
    source, feed, kept = CASES[name]
    model, report = convert(source, verify=False, optimization_level=0)
    assert [node.op for node in report.kept_fp32] == kept
    assert runs_in(model, "MatMul")[0] == "float16"
    assert verify(source, model, OptimizationConfig(provider="simulated"), samples=feed).error < 5e-3


def attention(masking, **values):
    text = f"""(float[4,48] x, float[1,4] keep) => (float[4,48] y) {{
        q = MatMul(x, w) k = Transpose(x) scores = MatMul(q, k) {masking} p = Softmax(masked) y = MatMul(p, x) }}"""
    return parse(text, w=matrix() / 7, **values)


@pytest.mark.parametrize(
    "source",
    [
        attention("off = Sub(one, keep) m = Mul(off, low) masked = Add(scores, m)", one=1.0, low=LOWEST),
        attention("off = Sub(one, keep) m = Mul(off, high) masked = Sub(scores, m)", one=1.0, high=1e9),
        attention("on = Cast<to=9>(keep) masked = Where(on, scores, low)", low=-1e30),
        attention("masked = Add(scores, causal)", causal=np.triu(np.full((4, 4), LOWEST, np.float32), 1)),
        attention(
            "s = Shape(scores) f = ConstantOfShape<value=float[1] {-1e12}>(s) t = Trilu(f, one) masked = Add(scores, t)",
            one=1,
        ),
    ],
)
@pytest.mark.parametrize("level", [0, 1])
def test_a_mask_saturates_though_the_samples_are_unpadded(convert, source, level):
    model, report = convert(source, {"x": X, "keep": np.ones((1, 4), np.float32)}, optimization_level=level)
    assert (report.kept_fp32, report.fp32_weights) == ([], [])
    padded = {"x": X, "keep": np.float32([[1, 1, 0, 0]])}
    assert verify(source, model, OptimizationConfig(provider="simulated"), samples=padded).error < 2e-3


def test_a_huge_factor_on_an_activation_is_no_mask(convert):
    model, _ = convert(attention("masked = Mul(scores, gain)", gain=-2e9), verify=False)
    assert stored(model)["gain"] == np.float32(-2e9)


def test_a_mask_that_reaches_an_output_keeps_its_value(convert):
    source, feed, _ = case("b = Less(x, zero) y = Where(b, low, h)", zero=0.0, low=-1e9)
    assert run(convert(source, feed)[0], feed)[0].min() == np.float32(-1e9)


def test_an_fp32_layer_norm_after_a_cast_still_loads(convert):
    source, feed, _ = case(
        """m = ReduceMean<axes=[-1]>(h) d = Sub(h, m) p = Pow(d, two) v = ReduceMean<axes=[-1]>(p) e = Add(v, eps)
           s = Sqrt(e) n = Div(d, s) g = Mul(n, gamma) b = Add(g, beta) y = MatMul(b, w)""",
        opset=17,
        two=2.0,
        eps=1e-5,
        gamma=normal(48),
        beta=normal(48, seed=3),
    )
    model, report = convert(source, feed, op_block_list=["Mul", "Add"])
    assert (report.verdict, len(nodes(model, "Sum"))) == ("passed", 1)


def test_all_that_predicts_a_length_stays_exact(convert):
    text = """(float[4,48] x) => (float[?,96] y) {
        [predict] h = MatMul(x, small) m = ReduceMax<keepdims=0>(h) c = Ceil(m) n = Cast<to=7>(c) r = Range(zero, n, one)
        rows = Gather(x, r) [render] y = MatMul(rows, w) }"""
    model, _ = convert(parse(text, small=matrix(48, 2), w=matrix(48, 96), zero=0, one=1), {"x": X})
    assert runs_in(model, "predict") + runs_in(model, "render") == ["float", "float16"]
    assert stored(model)["small"].dtype == np.float32


@pytest.mark.parametrize("perm", ["1,0,2", "1,2,0"])
@pytest.mark.parametrize("before", ["Tanh", "Atan"])
def test_a_transposed_batch_before_a_layer_does_not_crash_the_runtime(convert, perm, before):
    text = f"""(float[A,B,48] x) => (float[?,?,48] y) {{
        h = MatMul(x, w) a = {before}(h) t = Transpose<perm=[{perm}]>(a) y = MatMul(t, w) }}"""
    assert convert(parse(text, w=matrix()), {"x": normal(48, 2, 48)})[1].fp16_flop_share == 1
