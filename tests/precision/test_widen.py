"""Judging and mending an fp16 model of which there is no fp32 source."""

import numpy as np
import pytest

from onnx_fp16 import ConversionWarning, InputError, OptimizationConfig, VerificationError, verify
from tests.kit import FLOAT, HALF, dense, matrix, normal, parse, run, save

SIMULATED = OptimizationConfig(provider="simulated")
FEED = {"x": normal(4, 48) * 300}


def published(weights=None):
    """Its squares overflow."""
    text = """(float16[N,48] x) => (float[N,48] y) {
        h = MatMul(x, w) s = Mul(h, h) m = ReduceMean<axes=[1]>(s) r = Sqrt(m) n = Div(h, r) y = Cast<to=1>(n) }"""
    return parse(text, w=(matrix() if weights is None else weights).astype(np.float16))


def test_a_model_alone_is_judged_against_itself_in_fp32(cli, tmp_path):
    path = save(published(), tmp_path / "half.onnx")
    for scale, status in ((1, 1), (1e-2, 0)):
        np.savez(tmp_path / "sample.npz", x=FEED["x"] * scale)
        code, printed, _ = cli("verify", path, "--samples", tmp_path / "sample.npz")
        assert (code, "widened to fp32" in printed) == (status, True)


def test_an_fp32_model_alone_is_bad_input():
    with pytest.raises(InputError, match="has no fp16 values to judge"):
        verify(dense()[0])


def test_reconverting_mends_it_and_keeps_its_interface(convert):
    with pytest.raises(VerificationError):
        verify(published(), config=SIMULATED, samples=FEED)
    model, report = convert(published(), FEED, reconvert=True)
    assert (report.error < 2e-3, report.fp16_flop_share, report.fp32_weights) == (True, 1, [])
    assert [value.type.tensor_type.elem_type for value in (*model.graph.input, *model.graph.output)] == [HALF, FLOAT]


def test_clamped_weights_are_named(convert):
    with pytest.warns(ConversionWarning, match="'w' seems to have been clamped to 10000"):
        convert(published(np.clip(matrix() * 5e4, -1e4, 1e4)), reconvert=True, verify=False)


def test_a_constant_whose_last_digits_decide_a_bucket_is_restored(convert):
    text = """(int64[N] distance) => (int64[N] bucket) {
        f = Cast<to=10>(distance) l = Log(f) r = Div(l, base) s = Mul(r, count) bucket = Cast<to=7>(s) }"""
    source = parse(text, base=np.float16(np.log(16)), count=np.float16(8))
    model, _ = convert(source, reconvert=True, verify=False)
    assert run(model, {"distance": np.int64([2, 4, 16])})[0].tolist() == [2, 4, 8]
