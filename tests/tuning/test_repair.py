import math
import re
from collections import Counter

import numpy as np
import onnx
import pytest

from onnx_fp16 import ConversionWarning, OptimizationConfig, VerificationError, optimize, progress, verify
from onnx_fp16.errors import RunError
from onnx_fp16.report.text import summary
from onnx_fp16.simulation.runner import Runner
from onnx_fp16.tuning.bench import Bench
from onnx_fp16.tuning.pieces import Piece
from onnx_fp16.verification import verdict
from onnx_fp16.verification.loading import Loading
from tests.kit import dense, matrix, normal, parse, runs_in, stored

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
    _, report = convert(source, {"h0": normal(4, 48)}, repair_runs=4)
    assert (report.fp16_flop_share, report.fp32_weights) == (1, [])


def test_a_repaired_end_is_left_alone_the_next_time(convert):
    big = matrix(seed=20) * 300
    text = (
        "(float[N,48] x) => (float[N,48] y) { p = MatMul(x, big) q = MatMul(x, nearly) d = Sub(p, q) y = MatMul(d, w) }"
    )
    once, _ = convert(parse(text, big=big, nearly=big - matrix(seed=21), w=matrix()), FEEDS)
    assert runs_in(once, "MatMul") == ["float", "float", "float16"]
    assert convert(once, FEEDS)[0] == once


def test_a_narrow_pass_gets_the_margin_that_is_nearly_free(convert):
    source = chain(CANCELLING, offset=24.0)
    assert 5e-3 < convert(source, FEEDS, repair=False, tolerance=2e-2)[1].error / 2 < 1e-2
    _, report = convert(source, FEEDS, tolerance=2e-2)
    assert (report.error < 1e-2, report.fp16_flop_share) == (True, 1)


def test_a_narrow_pass_whose_error_lies_in_its_layers_costs_one_run(convert):
    source = chain("out = Identity(h4)")
    unrepaired, report = convert(source, FEEDS, repair=False)
    model, narrow = convert(source, FEEDS, tolerance=report.error / 0.6, probes=False)
    assert (model, narrow.repair_runs) == (unrepaired, 1)
    assert "Verify it on more samples before you ship it: it uses 60 % of its tolerance" in summary(narrow)
    assert "Next: Ship it." in summary(report)


@pytest.mark.parametrize(
    ("culprit", "share_of_tolerance"),
    [(CANCELLING, 2), (CANCELLING, 0.6), ("out = Identity(h4)", 0.6)],
    ids=["failure", "narrow pass that is widened", "narrow pass that stays"],
)
def test_only_the_file_that_is_kept_is_loaded_as_written(convert, monkeypatch, culprit, share_of_tolerance):
    source = chain(culprit, offset=24.0)
    tolerance = convert(source, FEEDS, repair=False, tolerance=0.1)[1].error / share_of_tolerance
    loaded, really_load = [], verdict.load_as_written

    def load(judge, file, flow):
        loaded.append(file.path.read_bytes())
        return really_load(judge, file, flow)

    monkeypatch.setattr(verdict, "load_as_written", load)
    model, _ = convert(source, FEEDS, tolerance=tolerance, probes=False)
    assert list(map(onnx.load_from_string, loaded)) == [model]


def test_a_narrow_pass_that_does_not_load_as_written_fails(convert, monkeypatch):
    source = chain("out = Identity(h4)")
    tolerance = convert(source, FEEDS, repair=False)[1].error / 0.6
    monkeypatch.setattr(verdict, "load_as_written", lambda *_: Loading(fault="The model does not load."))
    with pytest.raises(VerificationError, match="does not load"):
        convert(source, FEEDS, tolerance=tolerance, probes=False)


def test_without_repair_it_fails_and_writes_nothing(tmp_path):
    with pytest.raises(VerificationError) as raised:
        optimize(chain(CANCELLING), tmp_path / "out.onnx", OptimizationConfig(repair=False), samples=FEEDS)
    assert (raised.value.report.first_bad_node, raised.value.report.output) == ("down", None)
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


def test_an_error_that_varies_between_samples_is_a_greater_risk():
    assert Piece((), 0.4).risk(0) == pytest.approx(0.4**2)
    assert Piece((), 0.4, spread=4).risk(0) == pytest.approx(1.6**2)


def long_chain():
    lines = [f"a{n} = MatMul(h{n}, w{n % 3}) t{n} = Tanh(a{n}) h{n + 1} = Add(t{n}, h0)" for n in range(24)]
    lines[20] = "[up] high = Add(h20, far) [down] out = Sub(high, far) h21 = Add(out, h0)"
    text = f"(float[N,48] h0) => (float[N,48] h24, float[N,48] h5) {{ {' '.join(lines)} }}"
    return parse(text, far=500.0, **{f"w{n}": matrix(seed=n) for n in range(3)})


@pytest.mark.parametrize("settings", [{}, {"half_io": ["h0", "h5"]}, {"target": "webgpu"}])
def test_a_trial_in_stretches_scores_as_the_whole_model_does(convert, monkeypatch, settings):
    pairs, in_stretches = [], Bench.outcome

    def both(bench, plan, samples, give_up_above):
        whole = bench.judge.compare(bench._apply(bench.planner.flow.model, plan), samples, give_up_above)
        pairs.append((in_stretches(bench, plan, samples, give_up_above).score, whole.score))
        assert len(bench._stretches._stretches) > 4
        return whole

    monkeypatch.setattr(Bench, "outcome", both)
    assert {"down", "up"} <= set(
        repaired(convert(long_chain(), [{"h0": feed["x"]} for feed in FEEDS], probes=False, **settings)[1])
    )
    assert len(pairs) > 5 and all(own == whole for own, whole in pairs)


def test_one_row_of_a_batch_stands_in_for_it(convert, monkeypatch):
    monkeypatch.setattr("onnx_fp16.tuning.gauges._WORTH_SHRINKING", 0)
    rows, outcome = Counter(), Bench.outcome

    def counted(bench, plan, samples, give_up_above):
        rows.update(sample.feed.shapes["h0"][0] for sample in samples)
        return outcome(bench, plan, samples, give_up_above)

    monkeypatch.setattr(Bench, "outcome", counted)
    assert repaired(convert(long_chain(), [{"h0": feed["x"]} for feed in FEEDS])[1]) == ["down", "up"]
    assert rows[1] > rows[4] > 0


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


@pytest.mark.parametrize(("gains", "is_warned"), [((1, 12), True), ((12, 12), False)])
def test_a_model_that_amplifies_errors_on_some_samples_is_warned_of(convert, gains, is_warned):
    lines = [f"a{n} = MatMul(h{n}, w{n}) h{n + 1} = Tanh(a{n})" for n in range(12)]
    text = f"(float[N,48] h0, float gain) => (float[N,48] y) {{ {' '.join(lines)} g = Mul(h12, gain) y = Sin(g) }}"
    source = parse(text, **{f"w{n}": matrix(seed=n) * 1.5 for n in range(12)})
    feeds = [{"h0": normal(16, 48, seed=seed), "gain": np.array(gain, np.float32)} for seed, gain in enumerate(gains)]
    _, report = convert(source, feeds, probes=False)
    assert report.repair_runs
    assert any("amplifies a rounding error" in warning for warning in report.warnings) == is_warned


def test_a_stretch_that_does_not_load_leaves_the_search_to_the_whole_model(convert, monkeypatch):
    def refuse(*_):
        raise RunError("it does not load")

    monkeypatch.setattr("onnx_fp16.verification.judge.Judge.open_beside_others", refuse)
    assert repaired(convert(chain(CANCELLING), FEEDS)[1]) == ["down", "up"]


def test_a_margin_that_is_too_dear_is_given_up_only_in_part(convert):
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


def test_no_stretch_ends_among_the_scores_of_a_long_attention(convert, monkeypatch):
    block = """p{0} = MatMul(h{0}, w) t{0} = Transpose(p{0}) s{0} = MatMul(p{0}, t{0}) a{0} = Tanh(s{0})
        b{0} = Neg(a{0}) c{0} = Erf(b{0}) d{0} = Softmax(c{0}) m{0} = MatMul(d{0}, h{0}) h{1} = Add(m{0}, h{0})"""
    blocks = " ".join(block.format(n, n + 1) for n in range(0, 2)) + " k0 = Neg(h2) "
    tail = " ".join(f"k{n + 1} = Tanh(k{n})" for n in range(40))
    text = f"(float[N,48] h0) => (float[N,48] y) {{ {blocks} {tail} [up] u = Add(k40, far) [down] y = Sub(u, far) }}"
    largest, really_run = [], Runner.run

    def run(runner, feed, *arguments):
        largest.extend(value.size for value in feed.values())
        return really_run(runner, feed, *arguments)

    monkeypatch.setattr(Runner, "run", run)
    _, report = convert(parse(text, w=matrix(), far=500.0), [{"h0": normal(600, 48)}], probes=False)
    assert {"down", "up"} <= set(repaired(report))
    assert max(largest) == 600 * 48


def test_a_gate_that_one_sample_fails_is_searched_on_that_sample(convert, monkeypatch):
    """One faint channel is lost, which the norm over all channels does not show."""
    scales, offsets = np.ones(48, np.float32), np.zeros(48, np.float32)
    scales[0], offsets[0] = 0.025, 200
    text = """(float[N,48] x) => (float[N,48] y) {
        a = MatMul(x, w) t = Tanh(a) b = MatMul(t, v) s = Mul(b, scales) [up] u = Add(s, far) [down] y = Sub(u, far) }"""
    source = parse(text, w=matrix(), v=matrix(seed=1), scales=scales, far=offsets)
    feeds = [{"x": normal(16, 48, seed=seed)} for seed in range(6)]
    with pytest.raises(VerificationError, match="the samples taken together: channel 0"):
        convert(source, feeds, repair=False)
    counts, outcome = Counter(), Bench.outcome

    def counted(bench, plan, samples, give_up_above):
        counts[len(samples)] += 1
        return outcome(bench, plan, samples, give_up_above)

    monkeypatch.setattr(Bench, "outcome", counted)
    assert {"down", "up"} <= set(repaired(convert(source, feeds, probes=False)[1]))
    assert counts[1] + counts[2] > len(feeds)
