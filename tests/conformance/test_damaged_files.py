"""Seeded truncations and byte flips end in a result or in exit 2. ONNX_FP16_ALL_CASES=1 tries 1,000."""

import os
import random

import pytest

from tests.kit import matrix, normal, parse

SOURCE = parse(
    """(float[N,36] x, bool flag) => (float[N,4] y) {
        h = MatMul(x, w)
        half = Constant<value=float {0.5}>()
        shape = Shape(h)
        same = Reshape(h, shape)
        g = If(flag) <
            then_branch = a () => (float[N,4] p) { p = Mul(same, half) },
            else_branch = b () => (float[N,4] q) { q = Softmax<axis=-1>(same) }>
        mean = ReduceMean<axes=[1]>(g)
        shifted = Add(g, bias)
        y = Sub(shifted, mean)
    }""",
    w=matrix(36, 4),
    bias=normal(4),
).SerializeToString()


def damaged(seed):
    draw, data = random.Random(seed), bytearray(SOURCE)
    if seed % 4 == 0:
        return data[: draw.randrange(len(data))]
    for _ in range(draw.choice([1, 1, 2, 4])):
        at = draw.randrange(len(data))
        data[at] = data[at] ^ 1 << draw.randrange(8) if seed % 2 else draw.randrange(256)
    return data


@pytest.mark.parametrize("seed", range(1000 if os.environ.get("ONNX_FP16_ALL_CASES") else 150))
def test_a_damaged_file_gives_a_result_or_a_message(seed, cli, tmp_path):
    source, out = tmp_path / "damaged.onnx", tmp_path / "out.onnx"
    source.write_bytes(damaged(seed))
    status, printed, errors = cli(
        "optimize", source, "-o", out, "--provider", "simulated", *["--no-verify"] * (seed % 3 == 0)
    )
    assert {0: "PASSED" in printed or "UNVERIFIED" in printed, 1: "FAILED" in printed, 2: "error: " in errors}[status]
    assert sorted(tmp_path.iterdir()) == ([source, out] if status == 0 else [source])
