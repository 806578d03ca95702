"""Which of the ranked parts go to fp32, on made-up scores."""

from types import SimpleNamespace

import pytest

from onnx_fp16.tuning.bisection import Bisection


@pytest.mark.parametrize(
    ("without_the_last", "its_cost", "count"),
    [(0.52, 0.9, 2), (0.7, 0.9, 3), (0.52, 0.1, 3)],
    ids=["costly and by chance", "costly and needed", "cheap"],
)
def test_a_model_that_amplifies_keeps_its_margin_unless_only_chance_makes_that_costly(
    without_the_last, its_cost, count
):
    scores = {1: 2.0, 2: without_the_last, 3: 0.1}
    trials = SimpleNamespace(
        groups=(),
        start_score=5.0,
        findings=None,
        planner=SimpleNamespace(flow=SimpleNamespace(stored={})),
        goal=SimpleNamespace(score=0.5),
        headroom=6.0,
        amplifies=True,
        keeping=len,
        score=lambda kept, give_up_above: scores[kept],
    )
    search = Bisection(trials)
    search.count_to_keep = lambda *_: 1
    parts = [SimpleNamespace(cost=cost) for cost in (0.01, 0.01, its_cost, 0.5)]
    assert search.choose(parts)[0] == count
