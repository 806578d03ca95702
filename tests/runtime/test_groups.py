import numpy as np
import pytest

from onnx_fp16.errors import OutOfMemory, RunError
from onnx_fp16.runtime import groups


class Doubler:
    """A model that takes `pace` seconds for each element, by a clock of its own, and refuses negative numbers."""

    def __init__(self, monkeypatch, pace):
        self.pace, self.now, self.groups = pace, 0.0, []
        monkeypatch.setattr(groups.time, "perf_counter", lambda: self.now)

    def run(self, feed):
        self.now += self.pace * feed["x"].size
        if (feed["x"] < 0).any():
            raise RunError("negative")
        return {"y": 2 * feed["x"]}

    def together(self, feeds):
        self.groups.append([feed["x"].size for feed in feeds])
        return list(map(self.run, feeds))

    def each(self, feeds):
        return groups.run_quick_ones_in_groups(self.run, self.together, feeds)


def feeds_of(*sizes):
    return [{"x": np.full(size, at)} for at, size in enumerate(sizes)]


def test_quick_feeds_run_together_and_a_large_one_alone(monkeypatch):
    model = Doubler(monkeypatch, pace=1e-3)
    results = list(model.each(feeds_of(100, 100, 100, 5000, 100, 100)))
    assert [each["y"][0] for each in results] == [0, 2, 4, 6, 8, 10]
    assert model.groups == [[100, 100], [100, 100]]


def test_slow_feeds_never_run_together(monkeypatch):
    model = Doubler(monkeypatch, pace=1e-2)
    assert len(list(model.each(feeds_of(100, 100, 100)))) == 3
    assert model.groups == []


def test_an_error_comes_at_its_own_feed(monkeypatch):
    results = Doubler(monkeypatch, pace=0).each([*feeds_of(1, 1, 1), {"x": np.full(1, -1)}])
    assert [next(results)["y"][0] for _ in range(3)] == [0, 2, 4]
    with pytest.raises(RunError, match="negative"):
        next(results)


def test_feeds_that_lack_memory_together_run_alone(monkeypatch):
    def together(feeds):
        raise OutOfMemory("no room")

    results = groups.run_in_groups(Doubler(monkeypatch, pace=0).run, together, feeds_of(1, 1))
    assert [each["y"][0] for each in results] == [0, 2]
