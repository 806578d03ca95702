"""Seeded differential fuzzers: a rewritten model must answer as its source does, on every feed that the source takes.

ONNX_FP16_ALL_CASES=1 runs 1,000 graphs of each kind, and `-s` prints how often each rewrite was made.
"""

import os
from collections import Counter

import numpy as np
import onnx
import pytest

from onnx_fp16 import OptimizationConfig
from onnx_fp16.graph.canonical import canonicalise
from onnx_fp16.graph.selection import Selection
from onnx_fp16.precision.planner import Planner
from onnx_fp16.runtime.segments import cut
from onnx_fp16.storage.reader import load
from onnx_fp16.storage.scratch import Scratch
from onnx_fp16.storage.writer import write
from onnx_fp16.targets import CUDA
from onnx_fp16.testing import simulated_session
from onnx_fp16.tuning.ranges import Range
from onnx_fp16.tuning.streams import find_stream_scales, rescale_streams
from tests.fuzz import fusions, masks, opsets, segments, sizes, streams
from tests.fuzz.script import answered, assert_alike, plain_session
from tests.kit import nodes, run

SEEDS = range(1000 if os.environ.get("ONNX_FP16_ALL_CASES") else 40)

pytestmark = pytest.mark.filterwarnings("ignore::onnx_fp16.ConversionWarning")


def fuzz(case, check):
    """`check` gets a model and its answers, and returns the rewrites that it saw. Returns their counts."""
    seen, problems = Counter(), []
    for seed in SEEDS:
        model, feeds, *more = case(seed)
        if answers := answered(model, feeds):
            try:
                seen.update(["ran", *check(model, answers, *more)])
            except Exception as error:
                problems.append(f"seed {seed}: {error!r:.300}")
    print(dict(seen))
    assert not problems, "\n".join(problems)
    assert seen["ran"] > len(SEEDS) / 2
    return seen


def assert_same_answers(model, answers, tolerance=1e-4):
    session = plain_session(model)
    for feed, expected in answers:
        assert_alike(session.run(None, feed), expected, tolerance)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (fusions, {"Attention", "MultiHeadAttention", "EmbedLayerNormalization", "SkipLayerNormalization", "BiasGelu"}),
        (sizes, {"MultiHeadAttention"}),
    ],
    ids=["fusions", "sizes"],
)
def test_level_two_changes_no_answer(convert, kind, expected):
    def check(model, answers):
        fused, report = convert(model, fp16=False, verify=False, optimization_level=2)
        assert_same_answers(
            fused, [each for each in answers if kind is not sizes or not sizes.has_an_empty_value(each[1])]
        )
        return report.fusions

    assert fuzz(kind.case, check).keys() >= expected


def test_a_later_opset_changes_no_answer(convert):
    def check(model, answers, opset):
        raised, _ = convert(model, fp16=False, verify=False, opset=opset)
        assert raised.opset_import[0].version == opset
        assert_same_answers(raised, answers)
        return []

    fuzz(opsets.case, check)


def test_a_scaled_stream_changes_no_answer(tmp_path):
    scratch = Scratch(tmp_path)

    def ranges_of(model, feed):
        opened = onnx.ModelProto.FromString(model.SerializeToString())
        names = [name for node in nodes(model) for name in node.output]
        del opened.graph.output[:]
        opened.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        values = zip(names, run(opened, feed), strict=True)
        return {
            name: Range(float(each.max()), float(each.min()), np.inf, 0) for name, each in values if each.dtype == "f"
        }

    def check(model, answers):
        planner = Planner(canonicalise(load(model, scratch)).model, OptimizationConfig(), Selection(), CUDA)
        before = ranges_of(model, answers[0][0])
        scales = find_stream_scales(planner, before, scratch)
        scaled, origins = rescale_streams(planner, scales, scratch)
        write(scaled, tmp_path / "scaled.onnx")
        assert_same_answers(scaled := onnx.load(tmp_path / "scaled.onnx"), answers)
        for name, found in ranges_of(scaled, answers[0][0]).items():  # The search counts on these without a run.
            old, factor = origins.get(name, (name, 1))
            if old in before:
                assert found.peak == pytest.approx(before[old].peak * factor, rel=1e-4, abs=0), name
        return ["scaled"] * bool(scales.bits)

    assert fuzz(streams.case, check)["scaled"] > len(SEEDS) / 5


def test_a_mask_in_fp16_still_masks(convert):
    def check(model, answers):
        half, report = convert(model, verify=False)
        with simulated_session(half) as session:
            for feed, expected in answers:
                assert_alike(session.run(None, feed), expected, 2e-2)
        return ["in fp16"] * (not report.kept_fp32)

    assert fuzz(masks.case, check)["in fp16"] > len(SEEDS) / 10


def test_a_run_in_segments_gives_the_answers_of_a_whole_one(monkeypatch, tmp_path):
    monkeypatch.setenv("ONNX_FP16_SEGMENT_BYTES", str(segments.SEGMENT_BYTES))

    def check(model, answers):
        with simulated_session(model) as session:
            for feed, expected in answers:
                assert_alike(session.run(None, feed), expected, 1e-4)
        return ["cut"] * bool(cut(canonicalise(load(model, Scratch(tmp_path))).model, ()))

    assert fuzz(segments.case, check)["cut"] > len(SEEDS) / 2
