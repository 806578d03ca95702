"""Rows that the search never saw say how often later rows will miss."""

import re

import numpy as np
import pytest

from onnx_fp16 import OptimizationConfig, VerificationError, optimize, verify
from onnx_fp16.report.html import render
from onnx_fp16.report.text import summary
from onnx_fp16.verification.holdout import bound, rows_needed
from onnx_fp16.verification.judge import Judge
from tests.export import tiny_models
from tests.kit import dense, matrix, normal, parse, runs_in


def rows(count):
    return [{"x": normal(1, 48, seed=seed)} for seed in range(count)]


def failure(call, *arguments, **options):
    with pytest.raises(VerificationError) as caught:
        call(*arguments, **options)
    return caught.value.report


@pytest.mark.parametrize(
    ("misses", "count", "expected"), [(0, 150, 1 - 0.05 ** (1 / 150)), (2, 20, 0.28262), (3, 3, 1)]
)
def test_the_bound_is_clopper_and_pearsons(misses, count, expected):
    assert bound(misses, count) == pytest.approx(expected, rel=1e-4)


def test_the_rows_that_a_rate_needs():
    assert [rows_needed(misses, 0.01) for misses in (0, 1)] == [299, 473]


@pytest.mark.parametrize("samples", [rows(40), {"x": normal(40, 48)}], ids=["many files", "one file"])
def test_half_of_the_rows_are_held_out_and_the_summary_says_what_they_show(convert, samples):
    _, report = convert(dense()[0], samples)
    assert (report.rows, report.unseen.rows, report.unseen.misses) == (40, 20, 0)
    assert "0 of 20 unseen rows miss, so under 14 % of rows like these do (95 % confidence)" in summary(report)
    assert "Next: Ship it." in summary(report)
    assert [sum(getattr(each, side) for each in report.row_scores) for side in ("tuned", "unseen")] == [20, 20]


@pytest.mark.parametrize("samples", [None, rows(15), rows(1) * 40], ids=["synthetic", "few", "copies"])
def test_without_unseen_rows_nothing_is_claimed(convert, samples):
    _, report = convert(dense()[0], samples)
    assert report.unseen is None
    assert "Nothing unseen was checked" in summary(report) and "Ship it" not in summary(report)


@pytest.mark.parametrize(("share", "unseen"), [(0.25, 2), (0.99, 7), (0, None)])
def test_the_share_can_be_chosen(convert, share, unseen):
    report = convert(dense()[0], rows(8), holdout=share)[1]
    assert (report.unseen and report.unseen.rows) == unseen


def test_a_row_that_was_held_out_and_misses_is_repaired_and_no_longer_counts_as_unseen(convert):
    """Only one row is loud enough for its angle to need fp32. It is put in each place in turn."""
    source = parse("(float[N,48] x) => (float[N,48] y) { [angle] a = MatMul(x, w) y = Sin(a) }", w=matrix())
    found = set()
    for place in range(16):
        samples = rows(16)
        samples[place]["x"] *= 100
        converted, report = convert(source, samples, probes=False)
        assert (report.verdict, runs_in(converted, "angle")) == ("passed", ["float"])
        found.add(report.unseen and report.unseen.rows)
    assert found == {8, 4, None}


def test_a_repair_is_measured_on_the_hardest_samples_and_its_file_on_all(convert, monkeypatch):
    source = parse("(float[N,48] x) => (float[N,48] y) { [angle] a = MatMul(x, w) y = Sin(a) }", w=matrix())
    samples, counts, compare = rows(70), [], Judge.compare
    samples[60]["x"] *= 100
    monkeypatch.setattr(
        Judge, "compare", lambda *given, **more: counts.append(len(given[2])) or compare(*given, **more)
    )
    converted, report = convert(source, samples, probes=False, holdout=0)
    assert (report.verdict, report.rows, runs_in(converted, "angle")) == ("passed", 70, ["float"])
    assert counts == [70, 48, 70]


def test_a_rate_that_the_rows_cannot_show_fails_and_says_how_many_it_needs(convert):
    assert convert(dense()[0], rows(48), max_miss_rate=0.3)[1].verdict == "passed"
    (cause,) = failure(convert, dense()[0], rows(48), max_miss_rate=0.01).failures
    assert "299 unseen rows" in cause and "at least 598 rows" in cause


def with_faults(faults, **settings):
    """`verify` on 200 rows, of which the candidate multiplies the first few by these factors."""
    head = "(float[N,48] x, float[N,1] fault) => (float[N,48] y)"
    models = [parse(f"{head} {{ {body} }}") for body in ("y = Identity(x)", "y = Mul(x, fault)")]
    feed = {"x": normal(200, 48), "fault": np.float32([*faults, *[1] * (200 - len(faults))])[:, None]}
    return verify(*models, OptimizationConfig(provider="simulated", **settings), samples=feed)


def test_for_verify_all_rows_are_unseen_and_a_rate_allows_some_to_miss():
    report = failure(with_faults, [1.5, 2])
    assert (report.unseen.rows, report.unseen.misses) == (200, 2)
    assert "row 1 of sample 1" in report.failures[0]
    assert [(each.row, each.unseen) for each in report.worst_rows[:2]] == [(1, True), (0, True)]
    assert "Worst rows" in render(report)

    allowed = with_faults([1.5, 2], max_miss_rate=0.05)
    assert (allowed.verdict, allowed.unseen.misses, allowed.outputs["y"].passed) == ("passed", 2, True)
    assert "2 of 200 unseen rows miss" in failure(with_faults, [1.5, 2], max_miss_rate=0.02).failures[-1]


def test_no_rate_allows_a_nan():
    assert "NaN" in failure(with_faults, [np.nan], max_miss_rate=0.5).failures[0]


def test_a_generator_of_many_rows_is_taken_whole(convert):
    report = convert(dense()[0], ({"x": normal(10, 48, seed=seed)} for seed in range(200)), max_miss_rate=0.01)[1]
    assert (report.rows, report.unseen.rows) == (2000, 1000)


def test_the_texts_of_one_file_stay_on_one_side_and_the_worst_is_named_by_its_place(tmp_path):

    for name, count in (("a", 50), ("b", 50)):
        (tmp_path / f"{name}.txt").write_text("\n".join(f"{name} {'c ' * n}" for n in range(count)))
    folder = tiny_models.bert(tmp_path / "model")

    result = optimize(folder, tmp_path / "out", samples=[tmp_path / "a.txt", tmp_path / "b.txt"])

    (report,) = result.graphs.values()
    assert (report.rows, report.unseen.rows) == (100, 50)
    sides = {(re.fullmatch(r"texts \d+ to \d+ of .*(.)\.txt", row.sample)[1], row.unseen) for row in report.worst_rows}
    assert len(sides) == len(dict(sides))


def test_the_steps_of_a_decoder_on_one_prompt_count_as_one_row(tmp_path):

    (tmp_path / "a.txt").write_text("\n".join(f"a b {'c ' * n}" for n in range(24)))
    folder = tiny_models.llama(tmp_path / "model")

    (report,) = optimize(folder, tmp_path / "out", samples=tmp_path / "a.txt").graphs.values()

    assert (report.sample_count, report.rows, report.unseen.rows) == (12, 24, 12)
