import math
import re
from collections import Counter

import numpy as np
import pytest

import onnx_fp16
from onnx_fp16 import ConversionWarning, OptimizationConfig, VerificationError, optimize, progress, verify
from onnx_fp16.report.text import summary
from onnx_fp16.tuning.streams import rescale_streams
from tests.kit import dense, matrix, nodes, normal, parse, runs_in, stored

FEEDS = [{"x": normal(4, 48, seed=seed)} for seed in range(3)]


def chain(culprit, offset=500.0, **values):
    """Eight healthy layers, with something in the middle that nothing static gives away."""
    lines = [f"a{n} = MatMul(h{n}, w{n}) h{n + 1} = Tanh(a{n})" for n in range(8)]
    lines[4] = f"{culprit} a4 = MatMul(out, w4) h5 = Tanh(a4)"
    weights = {f"w{n}": matrix(seed=n) for n in range(8)}
    text = f"(float[N,48] x) => (float[N,48] h8) {{ h0 = Neg(x) {' '.join(lines)} }}"
    return parse(text, far=offset, **weights, **values)


CANCELLING = "[up] high = Add(h4, far) [down] out = Sub(high, far)"


def repaired(report):
    return sorted(kept.node for kept in report.kept_fp32 if kept.rule == "repair")


def test_only_the_culprit_goes_to_fp32_and_the_result_repeats(convert):
    model, report = convert(chain(CANCELLING), FEEDS)
    assert repaired(report) == ["down", "up"]
    assert (report.fp16_flop_share, report.error < 5e-3, 0 < report.repair_runs <= 120) == (1, True, True)
    assert all("alone gives an error of" in kept.reason for kept in report.kept_fp32)
    assert convert(chain(CANCELLING), FEEDS)[0] == model == convert(model, FEEDS)[0]


def test_weights_whose_rounding_is_the_cause_stay_fp32(convert):
    big = matrix(seed=20) * 300
    culprit = "[plus] p = MatMul(h4, big) [minus] q = MatMul(h4, nearly) [rest] out = Sub(p, q)"
    model, report = convert(chain(culprit, big=big, nearly=big - matrix(seed=21)), FEEDS)
    assert repaired(report) == ["minus", "plus", "rest"]
    assert sorted(report.fp32_weights) == ["big", "nearly"]
    assert np.array_equal(stored(model)["big"], big)


def test_an_error_in_every_block_is_mended_between_the_layers(convert):
    blocks = [f"a{n} = MatMul(h{n}, w{n}) b{n} = Add(a{n}, far) h{n + 1} = Sub(b{n}, far)" for n in range(8)]
    text = f"(float[N,48] h0) => (float[N,48] h8) {{ {' '.join(blocks)} }}"
    source = parse(text, far=100.0, **{f"w{n}": matrix(seed=n) for n in range(8)})
    lines = []
    with progress.listening(lambda activity, *_: lines.append(activity)):
        _, report = convert(source, {"h0": normal(4, 48)}, repair_runs=4)
    assert (report.fp16_flop_share, report.fp32_weights) == (1, [])
    assert not any("with 0 % of the weights" in line for line in lines)


def test_a_repaired_end_is_left_alone_the_next_time(convert):
    big = matrix(seed=20) * 300
    text = (
        "(float[N,48] x) => (float[N,48] y) { p = MatMul(x, big) q = MatMul(x, nearly) d = Sub(p, q) y = MatMul(d, w) }"
    )
    once, _ = convert(parse(text, big=big, nearly=big - matrix(seed=21), w=matrix()), FEEDS)
    assert runs_in(once, "MatMul") == ["float"] * 6 + ["float16"]  # Two products are split in three.
    assert convert(once, FEEDS)[0] == once


def test_a_narrow_pass_gets_the_margin_that_is_nearly_free(convert):
    source = chain(CANCELLING, offset=24.0)
    assert 5e-3 < convert(source, FEEDS, repair=False, probes=False, tolerance=2e-2)[1].error / 2 < 1e-2
    _, report = convert(source, FEEDS, probes=False, tolerance=2e-2)
    assert (report.error < 1e-2, report.fp16_flop_share) == (True, 1)


def test_a_narrow_pass_whose_error_lies_in_its_layers_costs_one_run(convert):
    source = chain("out = Identity(h4)")
    unrepaired, report = convert(source, FEEDS, repair=False)
    model, narrow = convert(source, FEEDS, tolerance=report.error / 0.6, probes=False)
    assert (model, narrow.repair_runs) == (unrepaired, 1)
    assert "Verify it on more samples before you ship it: it uses 60 % of its tolerance" in summary(narrow)


def test_without_repair_it_fails_and_writes_nothing(tmp_path):
    with pytest.raises(VerificationError) as raised:
        optimize(chain(CANCELLING), tmp_path / "out.onnx", OptimizationConfig(repair=False), samples=FEEDS)
    # Neither of the two nodes that cancel helps alone, so neither is blamed.
    assert (raised.value.report.first_bad_node, raised.value.report.output) == (None, None)
    assert "--no-repair" in " ".join(raised.value.report.failures)
    assert list(tmp_path.iterdir()) == []


def test_what_cannot_be_repaired_fails_with_its_best_candidate(tmp_path):
    source, out = chain(CANCELLING), tmp_path / "out.onnx"
    config = OptimizationConfig(node_allow_list=["up"], keep_failed=True)
    with pytest.raises(VerificationError) as converting:
        optimize(source, out, config, samples=FEEDS)
    with pytest.raises(VerificationError) as checking:
        verify(source, out, samples=FEEDS)
    assert 1e-2 < converting.value.report.error == checking.value.report.error < math.inf


@pytest.mark.parametrize("budget", [1, 6])
def test_the_budget_is_kept_and_a_mostly_fp32_result_is_warned_of(convert, budget):
    with pytest.warns(ConversionWarning, match="Under half"):
        _, report = convert(*dense(), tolerance=1e-5, repair_runs=budget)
    assert (report.repair_runs <= budget, report.fp16_flop_share) == (True, 0)


def long_chain():
    lines = [f"a{n} = MatMul(h{n}, w{n % 3}) t{n} = Tanh(a{n}) h{n + 1} = Add(t{n}, h0)" for n in range(24)]
    lines[20] = "[up] high = Add(h20, far) [down] out = Sub(high, far) h21 = Add(out, h0)"
    text = f"(float[N,48] h0) => (float[N,48] h24, float[N,48] h5) {{ {' '.join(lines)} }}"
    return parse(text, far=500.0, **{f"w{n}": matrix(seed=n) for n in range(3)})


@pytest.mark.parametrize("settings", [{}, {"half_io": ["h0", "h5"]}])
def test_a_search_in_segments_ends_where_one_on_the_whole_model_does(convert, settings):
    """The other converter takes only whole models."""
    feeds = [{"h0": feed["x"]} for feed in FEEDS]
    own, whole = (
        convert(long_chain(), feeds, probes=False, converter=converter, **settings)[1]
        for converter in ("native", "onnxconverter-common")
    )
    assert {"down", "up"} <= set(repaired(own))
    assert (repaired(own), own.repair_runs, own.error) == (repaired(whole), whole.repair_runs, whole.error)


def test_a_costly_model_is_searched_on_single_rows_of_its_batches(convert):
    text = """(float[N,64,512] x) => (float[N,64,512] y) {
        a = MatMul(x, w) t = Tanh(a) [up] u = Add(t, far) [down] d = Sub(u, far) b = MatMul(d, v) y = Tanh(b) }"""
    source, rows = parse(text, w=matrix(512, 512), v=matrix(512, 512, seed=2), far=500.0), Counter()

    def error(expected, actual):
        rows[len(expected)] += 1
        return np.linalg.norm(actual - expected) / np.linalg.norm(expected)

    _, report = convert(source, [{"x": normal(4, 64, 512)}], probes=False, output_tolerances={"y": error})
    assert repaired(report) == ["down", "up"]
    assert min(rows[1], rows[4]) > 0


def test_a_scaled_stream_is_given_up_if_no_repair_mends_what_it_does(convert, monkeypatch):
    def wrongly(*arguments):
        model, origins = rescale_streams(*arguments)
        nodes(model, "Add")[0].op_type = "Sub"
        return model, origins

    monkeypatch.setattr("onnx_fp16.pipeline.optimised.rescale_streams", wrongly)
    text = """(float[N,48] x) => (float[N,48] y) {
        a = MatMul(x, w) b = MatMul(x, v) stream = Add(a, b) y = LayerNormalization(stream, gain) }"""
    source = parse(text, w=matrix() * 2e4 + 500, v=matrix(seed=2) * 2e4, gain=np.ones(48, np.float32))
    _, report = convert(source, FEEDS)
    assert (report.verdict, "rescale_streams" in report.optimizations) == ("passed", False)
    assert any("scaling of streams was left out" in note for note in report.notes)


def test_progress_shows_the_best_so_far_and_the_time_left(convert):
    lines = []
    with progress.listening(lambda activity, *_: lines.append(activity)):
        convert(chain(CANCELLING), FEEDS)
    pattern = r"repair: best error \d\.\de-0\d with [\d.]+ % of the weights in fp16, at most \d+ s left"
    assert any(re.fullmatch(pattern, line) for line in lines)


def test_a_small_weight_of_a_repaired_node_is_stored_in_fp16_if_that_is_enough(convert):
    model, report = convert(
        chain("[up] high = Add(h4, offsets) [down] out = Sub(high, offsets)", offsets=normal(48) + 500), FEEDS
    )
    assert (repaired(report), report.fp32_weights) == (["down", "up"], [])
    assert stored(model)["offsets"].dtype == np.float16


def amplifier():
    """Each row's `gain` says how much the Sin at the end amplifies the errors of all layers."""
    lines = [f"a{n} = MatMul(h{n}, w{n}) h{n + 1} = Tanh(a{n})" for n in range(12)]
    text = f"(float[N,48] h0, float[N,1] gain) => (float[N,48] y) {{ {' '.join(lines)} g = Mul(h12, gain) y = Sin(g) }}"
    return parse(text, **{f"w{n}": matrix(seed=n) * 1.5 for n in range(12)})


def with_gains(gains, seed=0):
    return [{"h0": normal(len(gains), 48, seed=seed), "gain": np.array(gains, np.float32)[:, None]}]


def test_a_model_that_amplifies_errors_on_some_rows_gets_room_for_worse_rows(convert):
    model, report = convert(amplifier(), with_gains([0.5] * 44 + [8] * 4), probes=False, holdout=0)

    assert any("amplifies rounding errors" in note for note in report.notes)
    assert onnx_fp16.verify(amplifier(), model, samples=with_gains([16] * 32, seed=1)).verdict == "passed"


def test_the_looser_tolerance_that_the_summary_offers_needs_no_repair(convert):
    feeds = with_gains([0.5] * 44 + [8] * 4)
    _, report = convert(amplifier(), feeds, probes=False, holdout=0)
    (offered,) = re.findall(r"With --tolerance ([\d.]+), no repair", " ".join(report.notes))

    _, looser = convert(amplifier(), feeds, probes=False, holdout=0, tolerance=float(offered))

    assert (looser.verdict, looser.repair_runs, looser.fp16_weight_share) == ("passed", 0, 1)


def test_a_model_whose_rows_are_all_alike_gets_no_such_room(convert):
    _, report = convert(amplifier(), with_gains([12] * 48), probes=False, holdout=0)

    assert report.repair_runs
    assert not any("amplifies" in note for note in report.notes)


def test_a_margin_that_is_too_costly_is_given_up_only_in_part(convert):
    """Half of the tolerance needs the layers in fp32, and three quarters need only the nodes between them."""
    layers = " ".join(f"a{n} = MatMul(h{n}, w{n}) h{n + 1} = Tanh(a{n})" for n in range(8))
    weights = {f"w{n}": matrix(seed=n) for n in range(8)}
    feeds = [{"h0": feed["x"]} for feed in FEEDS]
    in_layers = convert(parse(f"(float[N,48] h0) => (float[N,48] h8) {{ {layers} }}", **weights), feeds)[1].error

    # Each of these pairs adds a little error, so that the margin can be had in small steps.
    pairs = " ".join(f"u{n} = Add(h{n}, f{n}) v{n} = Sub(u{n}, f{n}) h{n + 1} = Mul(v{n}, g{n})" for n in range(8, 24))
    weights |= {f"f{n}": 0.5 + n / 100 for n in range(8, 24)} | {f"g{n}": 1.125 ** (-1) ** n for n in range(8, 24)}
    source = parse(f"(float[N,48] h0) => (float[N,48] h24) {{ {layers} {pairs} }}", **weights)
    _, report = convert(source, feeds, tolerance=in_layers / 0.65, probes=False)
    assert report.repair_runs > 10
    assert report.error <= 0.75 * report.tolerance and report.fp16_flop_share > 0.5


def test_a_gate_that_one_sample_fails_is_repaired(convert):
    """One faint channel is lost, which the norm over all channels does not show."""
    scales, offsets = np.ones(48, np.float32), np.zeros(48, np.float32)
    scales[0], offsets[0] = 0.025, 200
    text = """(float[N,48] x) => (float[N,48] y) {
        a = MatMul(x, w) t = Tanh(a) b = MatMul(t, v) s = Mul(b, scales) [up] u = Add(s, far) [down] y = Sub(u, far) }"""
    source = parse(text, w=matrix(), v=matrix(seed=1), scales=scales, far=offsets)
    feeds = [{"x": normal(16, 48, seed=seed)} for seed in range(6)]
    with pytest.raises(VerificationError, match=r"row \d+ of sample \d: .* in channel 0"):
        convert(source, feeds, repair=False)
    assert {"down", "up"} <= set(repaired(convert(source, feeds, probes=False)[1]))
