"""A refusal, a crash and a stall are each told apart, and none of them ends the caller."""

import os
import signal

import numpy as np
import pytest

from onnx_fp16.errors import OutOfMemory, RunError
from onnx_fp16.runtime.executor import Executor
from onnx_fp16.runtime.portable import Portable
from onnx_fp16.runtime.process import worker
from tests.kit import parse

NEGATE = Portable(parse("(float x) => (float y) { y = Neg(x) }").SerializeToString())
ONE = {"x": np.array(1, np.float32)}


def test_a_refused_feed_leaves_the_session_usable():
    with Executor().open(NEGATE) as session:
        with pytest.raises(RunError, match="missing from input feed"):
            session.run({})
        assert session.run(ONE) == {"y": -1}


def test_sessions_that_share_a_checkpoint_each_get_their_own_part_of_it(tmp_path):
    np.array([1, 2, 3, 4], np.float16).tofile(shard := tmp_path / "shard")
    add = parse("(float x, float[2] w) => (float[2] y) { y = Add(x, w) }").SerializeToString()
    first, same, second = (
        Executor().open(Portable(add, widened=[("w", str(shard), offset, [2], False)])) for offset in (0, 0, 4)
    )
    first.close()
    with same, second:
        assert [each.run(ONE)["y"].tolist() for each in (same, second)] == [[2, 3], [4, 5]]


def test_a_loop_that_never_ends_is_stopped():
    text = """(float x) => (float y) { y = Loop("", yes, x) <body = b (int64 i, bool c, float v) => (bool d, float n) {
        d = Identity(c) n = Neg(v) }> }"""
    endless = Portable(parse(text, yes=np.array(True)).SerializeToString())
    with Executor(time_limit=0.2).open(endless) as session, pytest.raises(RunError, match="did not finish"):
        session.run(ONE)


@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
@pytest.mark.parametrize(
    ("name", "error", "cause"), [("SIGSEGV", RunError, "status -11$"), ("SIGKILL", OutOfMemory, "the system ended")]
)
def test_after_a_crash_the_next_session_gets_a_new_worker(name, error, cause):
    session = Executor().open(NEGATE)
    worker().process.send_signal(getattr(signal, name))
    with pytest.raises(error, match=cause):
        session.run(ONE)
    assert not session.is_alive
    with Executor().open(NEGATE) as fresh:
        assert fresh.run(ONE) == {"y": -1}
