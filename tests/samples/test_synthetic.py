import numpy as np
import pytest

from onnx_fp16 import ConversionWarning, InputError, verify
from onnx_fp16.errors import RunError
from onnx_fp16.graph.flow import Flow
from onnx_fp16.interface import Interface
from onnx_fp16.samples.synthetic.search import Synthesiser
from tests.kit import matrix, normal, parse, run

ENCODER = parse(
    """(int64[batch,seq] input_ids, int64[batch,seq] attention_mask, int64[batch,seq] position_ids) => (float[batch,seq,48] y) {
        e = Gather(words, input_ids) p = Gather(places, position_ids) y = Add(e, p) }""",
    words=normal(1000, 48),
    places=normal(77, 48),
)


def runner(model):
    def run_or_refuse(feed):
        try:
            return dict(zip((value.name for value in model.graph.output), run(model, feed), strict=True))
        except Exception as error:
            raise RunError(str(error)) from None

    return run_or_refuse


def feeds(model, **shapes):
    synthesiser, run = Synthesiser(Flow(model), Interface(Flow(model)), shapes), runner(model)
    return [each.feed for each in synthesiser.on_scale(run, synthesiser.first(run), 0)]


def test_tokens_are_seeded_within_the_table_mostly_low_and_padded():
    made = feeds(ENCODER)
    np.testing.assert_equal(made, feeds(ENCODER))
    ids = np.concatenate([feed["input_ids"][feed["attention_mask"] == 1] for feed in made])
    assert ids.min() == 0
    assert np.median(ids) < 100 < 500 < ids.max() < 1000
    assert made[0]["attention_mask"].sum(axis=1).tolist() == [64, 39]


def test_shape_fixes_an_axis_and_a_wrong_name_is_refused():
    assert {feed["input_ids"].shape for feed in feeds(ENCODER, batch=5, seq=7)} == {(5, 7)}
    with pytest.raises(InputError, match="no dynamic axis 'sek'. Did you mean 'seq'"):
        feeds(ENCODER, sek=7)


def test_a_decoder_is_fed_its_own_cache():
    text = """(int64[batch,seq] input_ids, float[batch,past_len,48] "past.0") => (float[batch,?,48] "present.0") {
        e = Gather(words, input_ids) "present.0" = Concat<axis=1>("past.0", e) }"""
    first, second, *_ = feeds(parse(text, words=normal(100, 48)))
    assert first["past.0"].shape[1] == 0
    assert np.array_equal(second["past.0"], normal(100, 48)[first["input_ids"]])


def test_flags_and_compared_constants_are_varied():
    text = "(bool flag, int64 rate) => (bool y) { a = Equal(rate, fast) b = Equal(rate, slow) c = Or(a, b) y = And(c, flag) }"
    made = feeds(parse(text, fast=16000, slow=8000))
    assert {(bool(feed["flag"]), int(feed["rate"])) for feed in made} == {(True, 16000), (False, 8000)}


def test_channels_come_from_the_weights_and_noise_is_warned_of(convert):
    model = parse("(float[N,5,H,W] x) => (float[N,2,?,?] y) { r = Sqrt(x) y = Conv(r, w) }", w=normal(2, 5, 3, 3))
    with pytest.warns(ConversionWarning, match="understates"):
        assert convert(model)[1].samples == "synthetic"
    assert (
        feeds(parse("(float[N,C,H,W] x) => (float[N,2,?,?] y) { y = Conv(x, w) }", w=normal(2, 5, 3, 3)))[0]["x"].shape[
            1
        ]
        == 5
    )


def test_if_none_will_run_samples_are_asked_for(convert):
    model = parse(
        "(float[N] x) => (float[37,48] y) { r = Reshape(x, shape) y = MatMul(r, w) }", shape=[37, 48], w=matrix()
    )
    with pytest.raises(InputError, match="No synthetic sample runs.*--samples"):
        convert(model)
    assert convert(model, shapes={"N": 37 * 48})[1].verdict == "passed"


def test_an_absurd_size_is_refused(convert):
    with pytest.raises(InputError, match="the limit is 268,435,456"):
        convert(parse("(float[1000000,1000000] x) => (float[?,?] y) { y = Relu(x) }"))


def test_a_costly_decoder_gets_a_small_latent():
    text = """(float[1,4,H,W] z) => (float[1,?,?,?] y) { h = Conv(z, a) u = Resize(h, "", up) y = Conv(u, b) }"""
    model = parse(text, a=normal(256, 4, 1, 1), b=normal(256, 256, 3, 3), up=[1.0, 1.0, 8.0, 8.0])
    first = Synthesiser(Flow(model), Interface(Flow(model)), {}).first(lambda feed: {}).feed
    assert first["z"].shape == (1, 4, 16, 16)


def test_images_and_audio_have_structure_and_the_range_that_the_graph_expects():
    image = feeds(parse("(float[1,3,H,W] x) => (float[1,3,H,W] y) { y = Div(x, top) }", top=255.0))[0]["x"]
    assert 0 <= image.min() < 60 and 200 < image.max() <= 255
    audio = feeds(parse("(float[1,1,T] x) => (float[1,2,?] y) { y = Conv(x, k) }", k=normal(2, 1, 400)))[0]["x"]
    assert audio.shape[-1] == 16000 and np.abs(audio).max() <= 1
    for signal in (image, audio):
        assert np.corrcoef(signal[..., 1:].ravel(), signal[..., :-1].ravel())[0, 1] > 0.7


def test_a_constant_that_is_added_dictates_a_size():
    model = parse("(float[N,T,C] x) => (float[N,T,C] y) { y = Add(x, places) }", places=normal(37, 5))
    assert feeds(model)[0]["x"].shape[1:] == (37, 5)


def test_sound_is_right_on_the_scale_of_16_bit_integers_too(convert):
    text = (
        "(float[N,1,T] x) => (float[N,64,?] y) { s = Conv<strides=[160]>(x, k) m = Abs(s) e = Add(m, one) y = Log(e) }"
    )
    source = parse(text, k=normal(64, 1, 512), one=1.0)
    model, _ = convert(source)
    assert verify(source, model, samples={"x": normal(1, 1, 16000, scale=8000)}).verdict == "passed"


def test_images_come_on_each_usual_scale_unless_the_model_gives_nan_there(convert):
    _, report = convert(parse("(float[1,3,32,32] x) => (float[1,3,32,32] y) { e = Add(x, one) y = Sqrt(e) }", one=1.05))
    assert {row.sample.partition(" from ")[2] for row in report.worst_rows} == {"0 to 1", "-1 to 1", "0 to 255"}
    assert "samples with 'x' from -2 to 2.5" in [each.name for each in report.dropped]


def test_an_axis_without_a_name_is_fixed_by_its_input_and_its_number():
    model = parse("(float[?,3,?] x) => (float[?,3,?] y) { y = Tanh(x) }")
    assert {feed["x"].shape[2] for feed in feeds(model, **{"x:2": 48})} == {48}
