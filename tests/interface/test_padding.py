"""A position is padding only if a mask hides it and the fp32 model ignores it."""

import numpy as np
import pytest

from onnx_fp16 import OptimizationConfig, VerificationError, verify
from tests.kit import normal, parse

MASK = np.int64([[1, 1, 1, 1], [0, 0, 1, 1]])
MIXING = "seen = Mul(x, real) context = ReduceSum(seen, tokens) h = Add(x, context)"


def model(body, junk, where, mask_name, output):
    """`junk` is added at the positions `where`. In the body, `on` is the mask and `off` its inverse."""
    text = f"""(float[B,4,4] x, int64[B,4] {mask_name}) => ({output} y) {{
        f = Cast<to=1>({mask_name}) on = Unsqueeze(f, last) off = Sub(one, on)
        damage = Mul({where}, junk) {body} }}"""
    return parse(text, last=[2], tokens=[1], one=1.0, junk=junk)


def check(body, where, junk=5.0, mask=MASK, mask_name="attention_mask", output="float[B,4,4]"):
    reference, candidate = (model(body, each, where, mask_name, output) for each in (0.0, junk))
    feed = {"x": normal(2, 4, 4), mask_name: mask}
    return verify(reference, candidate, OptimizationConfig(provider="simulated"), samples=feed)


def test_padded_positions_need_only_be_finite_and_are_counted():
    body = f"real = Identity(on) {MIXING} y = Add(h, damage)"
    (excuse,) = check(body, "off").excused
    assert (excuse.kind, excuse.where, excuse.count, excuse.total) == ("padding", "y", 8, 32)
    with pytest.raises(VerificationError):
        check(body, "off", junk=np.inf)


def test_the_model_decides_which_value_marks_padding_and_not_the_name():
    body = f"real = Identity(off) {MIXING} y = Add(h, damage)"
    assert check(body, "on", mask=1 - MASK).verdict == "passed"
    with pytest.raises(VerificationError):
        check(body, "off", mask=1 - MASK)


@pytest.mark.parametrize(
    "body",
    [
        pytest.param("y = Add(x, damage)", id="the mask hides nothing"),
        pytest.param("c = ReduceSum(x, tokens) h = Add(x, c) y = Add(h, damage)", id="the model reads the positions"),
        pytest.param(
            f"real = Identity(on) {MIXING} t = Transpose<perm=[0,2,1]>(h) y = Add(t, damage)",
            id="another axis has the same length",
        ),
    ],
)
def test_real_positions_are_judged(body):
    with pytest.raises(VerificationError):
        check(body, "off")
