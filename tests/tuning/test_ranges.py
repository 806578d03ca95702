"""Measured ranges and rescaling, with repair off so that it cannot cover for them."""

import numpy as np
import pytest

from onnx_fp16 import OptimizationConfig, verify
from tests.kit import matrix, normal, parse, runs_in, stored

FEED = {"x": normal(4, 48)}
SIMULATED = OptimizationConfig(provider="simulated")


def kept(report):
    return [(node.op, node.reason) for node in report.kept_fp32 if node.rule != "joins an fp32 region"]


@pytest.mark.parametrize(("peak", "expected"), [(120, []), (140, ["Mul", "Sqrt"])])
def test_a_value_within_four_times_of_the_limit_stays_fp32(convert, peak, expected):
    source = parse("(float[N] x) => (float[N] y) { s = Mul(x, x) y = Sqrt(s) }")
    _, report = convert(
        source, [{"x": np.float32([1])}, {"x": np.float32([-peak])}, {"x": np.float32([2])}], repair=False
    )
    reasons = [f"{side} reaches 2.0e+04, within 4× of fp16's limit" for side in ("output", "input")]
    assert kept(report) == list(zip(expected, reasons, strict=False))


@pytest.mark.parametrize(
    "body",
    [
        """y = If(yes) <then_branch = a () => (float[4,48] p) { s = Mul(x, x) p = Sqrt(s) },
                        else_branch = b () => (float[4,48] q) { q = Neg(x) }>""",
        """y = Loop(three, "", x) <body = b (int64 i, bool c, float[4,48] v) => (bool d, float[4,48] n) {
            d = Identity(c) s = Mul(v, v) r = Sqrt(s) n = Tanh(r) }>""",
        """y = Scan(x) <num_scan_inputs = 1, body = b (float[48] row) => (float[48] o) {
            o = If(yes) <then_branch = a () => (float[48] p) { s = Mul(row, row) p = Sqrt(s) },
                         else_branch = b () => (float[48] q) { q = Neg(row) }> }>""",
    ],
)
def test_ranges_are_measured_in_subgraphs_over_all_iterations(convert, body):
    source = parse(f"(float[4,48] x, bool yes) => (float[4,48] y) {{ {body} }}", three=3)
    x = normal(4, 48) * np.float32([[1], [300], [1], [1]])
    _, report = convert(source, {"x": x, "yes": np.array(True)}, repair=False)
    assert [op for op, _ in kept(report)] == ["Mul", "Sqrt"]
    assert any("got no values" in note for note in report.notes) == ("If" in body)


def test_some_subnormals_are_healthy_but_a_tensor_of_them_is_not(convert):
    source = parse("(float[1,N] x) => (float[1,N] y) { s = Mul(x, x) y = Mul(s, gain) }", gain=1e4)
    assert kept(convert(source, {"x": np.float32([[1e-4, 1e-3, 0.5]])}, repair=False)[1]) == []
    assert [op for op, _ in kept(convert(source, {"x": np.float32([[1e-4, 3e-4]])}, repair=False)[1])] == ["Mul", "Mul"]


def test_a_zero_must_not_reach_a_logarithm(convert):
    source = parse("(float[N] x) => (float[N] y) { s = Mul(x, x) r = Identity(s) y = Log(r) }")
    _, report = convert(source, {"x": np.float32([1e-4, 0.5])}, repair=False, probes=False)
    assert {reason for _, reason in kept(report)} >= {"Log gets values down to 1.0e-08; in fp16 3e-08 is zero"}


@pytest.mark.parametrize(
    ("product", "values"),
    [
        ("MatMul(h, down)", {}),
        ("Gemm<transB=1>(h, down, bias)", {"bias": normal(48) * 1e4}),
    ],
)
def test_a_product_whose_output_is_too_large_is_rescaled_exactly(convert, product, values):
    text = f"(float[N,48] x) => (float[N,48] y) {{ h = MatMul(x, up) [big] p = {product} y = Div(p, norm) }}"
    down = matrix(seed=2) * 900
    model, report = convert(
        parse(text, up=matrix() * 300, down=down, norm=1e3, **values), FEED, repair=False, probes=False
    )
    (rescaled,) = report.rescaled
    assert (rescaled.node, rescaled.weight, rescaled.weight_shift, rescaled.input_shift) == ("big", "down", 10, 0)
    assert np.array_equal(stored(model)["down"], (down / 2**10).astype(np.float16))
    assert (report.fp16_flop_share, report.fp16_weight_share, report.error < 1e-3) == (1, 1, True)


def test_a_product_whose_input_is_too_large_is_rescaled_too(convert):
    source = parse("(float[N,48] x) => (float[N,48] y) { y = MatMul(x, w) }", w=matrix())
    model, report = convert(source, {"x": normal(4, 48) * 1e7}, repair=False)
    assert (runs_in(model, "MatMul"), report.rescaled[0].input_shift > 8, report.error < 1e-3) == (
        ["float16"],
        True,
        True,
    )


def test_a_weight_shared_with_an_ordinary_product_is_not_shifted_for_it(convert):
    text = "(float[N,48] x) => (float[N,48] small, float[N,48] y) { small = MatMul(x, w) y = MatMul(small, w) }"
    model, report = convert(parse(text, w=matrix() * 500), FEED, repair=False)
    assert (runs_in(model, "MatMul"), len(report.rescaled), report.error < 1e-3) == (["float16"] * 2, 1, True)


def test_probes_find_the_token_that_the_samples_lack(convert):
    words = normal(500, 48)
    words[3] *= 200
    text = "(int64[B,T] input_ids) => (float[B,T,48] y) { e = Gather(words, input_ids) s = Mul(e, e) y = Sqrt(s) }"
    source = parse(text, words=words)
    model, _ = convert(source, {"input_ids": np.int64([[40, 41]])}, repair=False)
    assert verify(source, model, SIMULATED, samples={"input_ids": np.int64([[3, 41]])}).verdict == "passed"


def test_no_sample_is_measured_twice_when_a_stream_is_scaled_or_held_out_rows_join(convert, monkeypatch):
    read = []
    monkeypatch.setattr("onnx_fp16.tuning.ranges.advance", lambda *_: read.append(1))
    text = """(float[N,48] x) => (float[N,48] y, float[N,48] z) {
        a = MatMul(x, w) b = MatMul(x, v) stream = Add(a, b) y = LayerNormalization(stream, gain)
        angle = MatMul(x, u) z = Sin(angle) }"""
    source = parse(text, w=matrix() * 2e4, v=matrix(seed=2) * 2e4, u=matrix(seed=3), gain=np.ones(48, np.float32))
    opened = 0
    for loud in range(4):
        read.clear()
        samples = [{"x": normal(1, 48, seed=at) * (100 if at == loud else 1)} for at in range(16)]
        _, report = convert(source, samples, probes=False)
        unseen = report.unseen.rows if report.unseen else 0
        assert report.optimizations["rescale_streams"] == 1
        assert 8 <= len(read) <= 16 - unseen
        opened += len(read) > 8
    assert opened
