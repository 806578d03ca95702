"""A run on a sparse copy of a table gives what a run on the whole table gives."""

import sys

import numpy as np
import pytest

from onnx_fp16.runtime import tables
from onnx_fp16.testing import simulated_session
from tests.kit import normal, parse, run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux needs the copies")

LOOP = """y = Loop(two, "") <body = b (int64 i, bool c) => (bool d, float[?,8] rows) {{
    d = Identity(c) bag = Gather(ids, i) {} }}>"""


@pytest.mark.parametrize(
    ("body", "is_copied"),
    [
        ("y = Gather(table, ids)", True),
        ("shifted = Add(ids, two) y = Gather(table, shifted)", True),
        (LOOP.format("rows = Gather(table, bag)"), True),
        (LOOP.format("shifted = Add(bag, i) rows = Gather(table, shifted)"), False),
        ("rows = Gather(table, ids) mean = ReduceMean<axes=[0]>(table) y = Sub(rows, mean)", False),
    ],
)
def test_only_foreseeable_lookups_use_a_copy_and_all_are_right(monkeypatch, body, is_copied):
    monkeypatch.setattr(tables, "HUGE_BYTES", 10_000)
    model = parse(f"(int64[2,L] ids) => (float[2,?,8] y) {{ {body} }}", table=normal(5000, 8), two=2)
    with simulated_session(model) as session:
        for ids in ([[7, 4000], [-3, 7]], [[1, 2, 3], [4000, 4990, 9]]):
            feed = {"ids": np.int64(ids)}
            np.testing.assert_allclose(session.run(None, feed)[0], run(model, feed)[0], atol=1e-6)
        assert bool(session._runner._tables._copies) == is_copied
