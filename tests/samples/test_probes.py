"""Which probes are made from the samples."""

import numpy as np
import pytest

from onnx_fp16.graph.flow import Flow
from onnx_fp16.interface import Interface
from onnx_fp16.samples.on_disk import OnDisk
from onnx_fp16.samples.probes import Probe, make_probes
from onnx_fp16.storage.scratch import scratch_space
from onnx_fp16.targets import CUDA
from tests.kit import matrix, normal, parse
from tests.samples.test_synthetic import ENCODER, feeds, runner


def probes(model, *samples):
    flow = Flow(model)
    with scratch_space() as scratch:
        stored = [OnDisk(feed, scratch) for feed in samples]
        made = make_probes(flow, CUDA.half, Interface(flow), runner(model), stored, ())
        return {probe.change.level or probe.change.span: probe.feed for probe in made if isinstance(probe, Probe)}


def test_tokens_reach_the_models_limit_an_empty_row_and_the_end_of_the_table():
    made = probes(ENCODER, feeds(ENCODER, seq=8)[0])
    assert made["up to 77 random tokens"]["input_ids"].shape == (1, 77)
    assert made["padded rows"]["attention_mask"].mean(axis=1).tolist() == [1, 0.5, 0]
    assert made["ids from the whole table"]["input_ids"].max() == 999
    assert made["up to 67"]["position_ids"].max() == 67


def test_levels_count_from_the_quietest_sample_and_from_the_loudest():
    model = parse("(float[1,T] x) => (float[1,T] y) { y = Tanh(x) }")
    wave = normal(1, 100)
    made = probes(model, {"x": wave}, {"x": wave * 10})
    np.testing.assert_allclose(made[0.001]["x"], wave / 1000, rtol=1e-5)
    np.testing.assert_allclose(made[4]["x"], wave * 40, rtol=1e-5)
    assert made["a length of up to 1600"]["x"].shape == (1, 1600)


def test_an_image_gets_darker_brighter_and_larger_within_its_own_range():
    model = parse("(uint8[N,H,W,3] x) => (float[N,H,W,3] y) { y = Cast<to=1>(x) }")
    made = probes(model, {"x": np.random.default_rng(0).integers(0, 256, (1, 16, 24, 3)).astype(np.uint8)})
    assert (made["darker"]["x"].max(), made["brighter"]["x"].min()) == (26, 191)
    assert made["up to 64×96"]["x"].shape == (1, 64, 96, 3)


def test_a_costly_model_gets_no_probe_that_takes_many_times_its_samples():
    model = parse(
        "(float[1,3,H,W] x) => (float[1,?,?,?] y) { h = Conv(x, a) y = Conv(h, b) }",
        a=normal(64, 3, 3, 3),
        b=normal(64, 64, 3, 3),
    )
    assert set(probes(model, {"x": normal(1, 3, 256, 256)})) == {"darker", "brighter"}


def test_a_probe_that_the_fp32_model_refuses_is_dropped_and_settings_stay():
    text = "(float[1,T] x, float speed) => (float[1,48] y) { h = MatMul(x, w) s = Sub(top, x) r = Sqrt(s) t = Add(h, r) y = Mul(t, speed) }"
    made = probes(parse(text, w=matrix(), top=4.0), {"x": normal(1, 48), "speed": np.array(1.5, np.float32)})
    assert set(made) == {0.001, 0.03}
    assert {float(feed["speed"]) for feed in made.values()} == {1.5}


def test_a_probe_on_which_fp32_gives_only_its_own_rounding_errors_costs_no_weights(convert):
    """On a quiet input, this variance is far below the last digit of the two means."""
    text = """(float[N,32] x) => (float[N,1] y) {
        h = MatMul(x, w) level = Add(h, offset) squares = Mul(level, level)
        mean_square = ReduceMean<axes=[1]>(squares) mean = ReduceMean<axes=[1]>(level)
        square_mean = Mul(mean, mean) y = Sub(mean_square, square_mean) }"""
    model = parse(text, 17, w=normal(32, 32) / 32**0.5, offset=np.float32(60))
    _, report = convert(model, [{"x": normal(8, 32, seed=1)}])
    assert (report.verdict, report.fp16_flop_share) == ("passed", 1)


@pytest.mark.parametrize(
    ("shape", "body", "levels"),
    [
        ((1, 500), "y = Tanh(x)", {0.001, 0.03, 4}),
        ((1, 500), "y = LpNormalization(x)", {0.001, 0.03, 4, 1000}),
        ((1, 80, 100), "y = Tanh(x)", {0.25, 4}),
    ],
)
def test_the_levels_follow_the_kind_of_signal(shape, body, levels):
    model = parse(f"(float{list(shape)} x) => (float{list(shape)} y) {{ {body} }}")
    assert set(probes(model, {"x": normal(*shape)})) == levels


def test_positions_that_no_table_limits_are_moved_on_by_30000():
    text = """(int64[B,T] input_ids, int64[B,T] position_ids) => (float[B,T] y) {
        e = Gather(words, input_ids) p = Cast<to=1>(position_ids) s = Sin(p) y = Mul(e, s) }"""
    feed = {"input_ids": np.arange(8)[None], "position_ids": np.arange(8)[None]}
    assert probes(parse(text, words=normal(100)), feed)["up to 30,007"]["position_ids"].min() == 30_000
