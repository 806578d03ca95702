"""A position is excused only if a mask hides it, and its value is an accident of the mask's constant."""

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


def test_a_masked_position_is_judged_like_any_other():
    with pytest.raises(VerificationError):
        check(f"real = Identity(on) {MIXING} y = Add(h, damage)", "off")


def attention(constant, hidden, junk):
    """In a row that is all padding, every score gets the constant."""
    text = f"""(float[B,4,4] x, int64[B,4] attention_mask) => (float[B,4,4] y) {{
        f = Cast<to=1>(attention_mask) inverse = Sub(one, f) keys = Unsqueeze({hidden}, tokens) mask = Mul(keys, low)
        t = Transpose<perm=[0,2,1]>(x) s = MatMul(x, t) m = Add(s, mask) p = Softmax(m) a = MatMul(p, x) h = Add(a, x)
        y = Add(h, junk) }}"""
    return parse(text, one=1.0, tokens=[1], low=constant, junk=np.float32(junk).reshape(3, 4, 1))


@pytest.mark.parametrize("constant", [-1e4, -3e38])
@pytest.mark.parametrize("hides_with", [0, 1])
def test_only_what_depends_on_the_size_of_the_masks_constant_is_excused(constant, hides_with):
    hidden = np.array([[0, 0, 0, 0], [0, 0, 1, 1], [1, 1, 1, 1]])
    feed = {"x": normal(3, 4, 4), "attention_mask": hidden if hides_with else 1 - hidden}

    def check_with(junk, **settings):
        models = (attention(constant, "f" if hides_with else "inverse", each) for each in (0 * hidden, junk))
        return verify(*models, OptimizationConfig(tf32=False, **settings), samples=feed)

    in_the_empty_row = hidden * [[0], [0], [5]]
    (excuse,) = check_with(in_the_empty_row).excused
    assert (excuse.kind, excuse.count, excuse.total) == ("padding", 16, 48)
    for junk, settings in ((hidden * [[0], [5], [0]], {}), (in_the_empty_row, {"strict": True})):
        with pytest.raises(VerificationError):
            check_with(junk, **settings)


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
