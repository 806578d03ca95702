"""A failure says what to do."""

import numpy as np
import pytest

from onnx_fp16 import VerificationError
from tests.kit import matrix, normal, parse

FEED = {"x": normal(8, 48)}


def failed(convert, model, **settings):
    with pytest.raises(VerificationError) as caught:
        convert(model, FEED, **settings)
    return caught.value.report


@pytest.mark.parametrize(
    ("settings", "flag"),
    [({"keep_io_types": False}, "--no-keep-io-types"), ({"output_dtype": "float16", "half_io": ["x"]}, "--output-dtype"), ({"op_allow_list": ["Mul"]}, "--allow-op")],
)  # fmt: skip
def test_it_names_the_setting_that_forced_it(convert, settings, flag):
    model = parse("(float[N,48] x) => (float[N,48] price) { z = MatMul(x, w) price = Mul(z, k) }", w=matrix(), k=5e4)
    report = failed(convert, model, **settings)
    assert (f"forced by {flag}:" in report.failures[-1], report.spans) == (True, {})


def cancelling():
    """The first product rounds a large offset, and the last shows that by taking the offset off."""
    text = """(float[N,48] x) => (float[N,24] y) {
        [shift] h = Gemm(x, w, offset)  [pass_on] r = Relu(h)  [difference] y = MatMul(r, pairs)
    }"""
    pairs = np.concatenate([np.eye(24), -np.eye(24)]).astype(np.float32)
    return parse(text, w=matrix(), offset=np.full(48, 3000, np.float32), pairs=pairs)


def test_a_node_is_blamed_only_if_its_return_to_fp32_helps(convert):
    report = failed(convert, cancelling(), repair=False)
    assert (report.first_bad_node, "--no-repair allows no search" in report.failures[-1]) == (None, True)
    assert (
        failed(
            convert, cancelling(), repair=False, tf32=False, node_block_list=["pass_on", "difference"]
        ).first_bad_node
        == "shift"
    )


def test_no_tolerance_above_a_fifth_is_offered(convert):
    assert (
        "No tolerance that still means anything would pass."
        in failed(convert, cancelling(), repair=False, probes=False).failures
    )
