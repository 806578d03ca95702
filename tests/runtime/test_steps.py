"""Steps inside the worker give what one run after another gives."""

import numpy as np
import pytest

from onnx_fp16.runtime.backends import Backend
from onnx_fp16.samples.scenario import Recurrence
from onnx_fp16.storage.scratch import Scratch
from onnx_fp16.targets import CUDA
from tests.kit import matrix, normal, parse


@pytest.mark.parametrize("keep_io_types", [True, False])
@pytest.mark.parametrize("gain", [0.1, 1.5], ids=["a state that settles", "one that does not"])
def test_they_are_the_same_bit_for_bit(convert, tmp_path, keep_io_types, gain):
    text = "(float[1,48] x, float[1,48] h) => (float[1,48] next) { a = MatMul(h, w) b = Add(a, x) next = Tanh(b) }"
    half, _ = convert(parse(text, w=matrix() * gain), verify=False, keep_io_types=keep_io_types)
    feed = {"x": normal(1, 48, scale=0.1), "h": np.zeros((1, 48), np.float32)}
    whole = Recurrence({"h": "next"}, ["next"], (16, 128), [{"x": normal(1, 48, seed=seed)} for seed in (1, 2, 3)])
    with Backend(CUDA, Scratch(tmp_path)).open(half) as runner:
        inside, outside = (whole.play(runner.run, feed, steps)["next"] for steps in (runner.run_steps, None))
        (first,) = whole.first_windows(1).play(runner.run, feed, runner.run_steps)["next"]
    assert [window.tobytes() for window in inside] == [window.tobytes() for window in outside]
    assert first.tobytes() == inside[0].tobytes() and len(np.unique(inside[1])) > 100
