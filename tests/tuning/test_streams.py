"""Exact rescaling beyond MatMul: whole streams, convolutions and quantised products."""

import numpy as np
import pytest

from tests.kit import matrix, normal, parse

NORMS = {
    "LayerNormalization": "LayerNormalization<epsilon=1000000000.0>({}, gain, bias)",
    "SimplifiedLayerNormalization": "SimplifiedLayerNormalization<epsilon=1000000000.0>({}, gain)",
}


def blocks(norm, tail="", outputs="float[N,48] y"):
    """The epsilon is large enough to matter."""
    text = f"""(float[N,48] x) => ({outputs}) {{
        s0 = MatMul(x, w) p = MatMul(x, huge) b = Add(p, shift) s1 = Add(s0, b)
        n1 = {NORMS[norm].format("s1")} u = Gemm(n1, huge, shift) short = MatMul(s1, w) s2 = Add(short, u)
        n2 = {NORMS[norm].format("s2")} y = MatMul(n2, w) {tail} }}"""
    return parse(text, w=matrix(), huge=matrix(seed=2) * 5e4, shift=normal(48) * 1e4, gain=normal(48), bias=normal(48))


@pytest.mark.parametrize("norm", NORMS)
def test_a_stream_that_only_normalisations_read_needs_no_casts(convert, norm):
    _, report = convert(blocks(norm), {"x": normal(4, 48)}, repair=False)
    assert (report.kept_fp32, report.casts_added, report.fp16_weight_share) == ([], 2, 1)
    assert (report.optimizations["rescale_streams"], report.error < 2e-3) == (1, True)


@pytest.mark.parametrize("tail", ["z = Identity(s2)", "a = Abs(s2) z = Sqrt(a)"])
def test_a_stream_whose_true_size_is_needed_is_left_alone(convert, tail):
    _, report = convert(blocks("LayerNormalization", tail, "float[N,48] y, float[N,48] z"), {"x": normal(4, 48)})
    assert ("rescale_streams" in report.optimizations, report.error < 2e-3) == (False, True)


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_a_convolution_is_rescaled_with_its_bias(convert, op):
    text = f"(float[1,8,9,9] x) => (float[1,8,?,?] y) {{ y = {op}(x, k, b) }}"
    source = parse(text, k=normal(8, 8, 3, 3) * 9e3, b=normal(8) * 1e4)
    _, report = convert(source, {"x": normal(1, 8, 9, 9)}, repair=False)
    assert (len(report.rescaled), report.fp16_flop_share, report.error < 1e-3) == (1, 1, True)


def test_a_four_bit_product_is_rescaled_through_its_scales(convert):
    text = """(float[N,32] x) => (float[N,16] y) {
        y = com.microsoft.MatMulNBits<K=32, N=16, bits=4, block_size=32>(x, codes, scales) }"""
    codes = np.random.default_rng(0).integers(0, 256, (16, 1, 16)).astype(np.uint8)
    source = parse(text, domains=["com.microsoft"], codes=codes, scales=np.abs(normal(16)) * 500)
    _, report = convert(source, {"x": normal(4, 32) * 100}, repair=False)
    assert (report.rescaled[0].weight, report.fp16_flop_share, report.error < 1e-3) == ("scales", 1, True)
