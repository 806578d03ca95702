import numpy as np
import pytest

from onnx_fp16 import ConversionWarning, InputError, pad_batch
from onnx_fp16.runtime.runner import Runner
from tests.evaluation.models import FP32, byte_data, byte_lstm, classifier, encoder, inputs, tokens
from tests.kit import normal, parse, run, save

MEAN_OF_ALL = "pooled = ReduceMean<axes=[1], keepdims=0>(hidden)"
MAXIMUM = "pooled = ReduceMax<axes=[1], keepdims=0>(hidden)"


def shapes(feed):
    return {name: np.shape(value) for name, value in feed.items()}


def assert_harmless(model, feed, padded, unpad):
    for actual, expected in zip(unpad(run(model, inputs(padded))), run(model, inputs(feed)), strict=True):
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("mask_axes", [None, "rows,mask_dynamic_axes_1", "?,?"])
def test_five_tokens_become_eight_and_outputs_are_cut_back(mask_axes):
    model, feed = encoder(mask_axes=mask_axes), tokens()
    padded, unpad = pad_batch(model, feed)
    assert shapes(padded) == {"input_ids": (2, 8), "attention_mask": (2, 8)}
    assert shapes(feed)["input_ids"] == (2, 5)
    assert_harmless(model, feed, padded, unpad)
    assert unpad({"hidden": run(model, padded)[0]})["hidden"].shape == (2, 5, 2)
    with pytest.raises(InputError, match="all 2 outputs"):
        unpad(run(model, padded)[:1])


def test_bytes_and_tokens_are_padded_but_never_the_classes():
    model, feed = byte_lstm(), byte_data()
    padded, unpad = pad_batch(model, feed)
    assert shapes(padded) == {"token_bytes": (6, 8, 16), "byte_lengths": (6, 8), "lengths": (6,), "soft_labels": (6, 5)}
    assert padded["byte_lengths"].dtype == np.int32
    assert run(model, inputs(padded))[0].shape == (6, 5)
    assert_harmless(model, feed, padded, unpad)


def test_soft_labels_that_are_an_input_keep_a_width_that_equals_the_length():
    model = parse(
        """(float[N,T] x, float[N,T] mask, float[N,C] soft_labels) => (float[N,C] y) {
            kept = Mul(x, mask)
            total = ReduceSum(kept, one)
            y = Mul(total, soft_labels)
        }""",
        one=[1],
    )
    padded, _ = pad_batch(model, dict.fromkeys(("x", "mask", "soft_labels"), np.ones((2, 5), np.float32)))
    assert shapes(padded) == {"x": (2, 8), "mask": (2, 8), "soft_labels": (2, 5)}


@pytest.mark.parametrize(
    ("model", "feed", "config"),
    [
        (byte_lstm(), byte_data(), FP32),
        (encoder(), tokens(16), None),
        (encoder(axes="batch,5"), tokens(), None),
        (classifier(), {"x": normal(3, 16)}, None),
        (parse("(float[N,T] x) => (float[N,T] y) { y = Relu(x) }"), {"x": normal(3, 5)}, None),
    ],
    ids=["fp16 off", "a multiple already", "fixed length", "batch axis", "no mask"],
)
def test_nothing_changes(model, feed, config):
    padded, unpad = pad_batch(model, feed, config)
    assert shapes(padded) == shapes(feed)
    assert_harmless(model, feed, padded, unpad)


def test_a_mask_that_the_model_does_not_honour_is_found_out():
    with pytest.warns(ConversionWarning, match="Not padding axis 1 of 'input_ids' to 8: it changes .*'logits'"):
        padded, _ = pad_batch(encoder(MEAN_OF_ALL), tokens())
    assert shapes(padded) == shapes(tokens())
    with pytest.raises(InputError, match="Cannot pad"):
        pad_batch(encoder(MEAN_OF_ALL), tokens(), axes="tokens")


def test_padding_that_was_harmless_by_luck_is_not_trusted():
    model = parse("(float[N,T] x, int64[N] lengths) => (float[N,1] y) { y = ReduceMax<axes=[1]>(x) }")
    x, lengths = abs(normal(2, 5)), np.array([5, 5])
    assert pad_batch(model, {"x": x, "lengths": lengths})[0]["x"].shape == (2, 8)
    assert pad_batch(model, {"x": -x, "lengths": lengths})[0]["x"].shape == (2, 5)


def test_a_mask_that_only_zeroes_is_not_trusted_under_a_maximum():
    model = encoder(MAXIMUM, table=np.repeat(np.arange(8, dtype=np.float32)[:, None] - 4.5, 2, 1))
    high, low = ({"input_ids": np.full((1, 5), id), "attention_mask": np.ones((1, 5), np.int64)} for id in (7, 2))
    pad_batch(model, high)
    assert_harmless(model, low, *pad_batch(model, low))


def test_the_model_is_not_run_again_for_a_length_that_is_proven(tmp_path, monkeypatch):
    path = save(encoder(), tmp_path / "model.onnx")
    pad_batch(path, tokens(13))
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "run", None)
        assert_harmless(path, tokens(3), *pad_batch(path, tokens(3)))
    save(encoder(MEAN_OF_ALL), path)
    assert pad_batch(path, tokens(3))[0]["input_ids"].shape == (2, 3)


def test_a_batch_that_needs_no_run_starts_no_process(tmp_path, monkeypatch):
    save(encoder(), path := tmp_path / "model.onnx")
    pad_batch(path, tokens())
    monkeypatch.setattr("onnx_fp16.runtime.process.WorkerProcess", lambda: pytest.fail("a worker was started"))
    assert shapes(pad_batch(path, tokens())[0])["input_ids"] == (2, 8)


def test_a_batch_is_not_padded_beyond_the_last_position():
    model = parse(
        """(float[N,T] x, float[N,T] mask) => (float[N,T] y) {
            length = Shape<start=1>(x)
            own = Slice(places, zero, length)
            placed = Add(x, own)
            y = Mul(placed, mask)
        }""",
        places=normal(14),
        zero=[0],
    )
    lengths = [pad_batch(model, {"x": normal(2, n), "mask": np.ones((2, n))})[0]["x"].shape[1] for n in (5, 13, 6)]
    assert lengths == [8, 13, 8]


@pytest.mark.parametrize(
    ("weights", "real", "new"),
    [("w = Sub(unit, padding_mask)", 0, 1), ("w = Exp(padding_mask)", 0, -1e4), ("w = Abs(padding_mask)", 1, 0)],
)
def test_a_mask_is_extended_in_its_own_convention(weights, real, new):
    model = parse(
        f"""(float[N,T] x, float[N,T] padding_mask) => (float[N,1] y) {{
            {weights}
            e = Exp(x)
            kept = Mul(e, w)
            y = ReduceSum(kept, one)
        }}""",
        one=[1],
        unit=1.0,
    )
    padded, _ = pad_batch(model, {"x": normal(1, 5), "padding_mask": np.full((1, 5), real, np.float32)})
    assert padded["padding_mask"].tolist() == [[real] * 5 + [new] * 3]


def test_ids_that_the_graph_masks_by_value_get_that_value():
    model = parse(
        """(int64[N,T] input_ids) => (float[N,1] y) {
            words = Gather(table, input_ids)
            absent = Equal(input_ids, pad)
            kept = Where(absent, nothing, words)
            y = ReduceSum(kept, one)
        }""",
        table=normal(8),
        pad=1,
        nothing=0.0,
        one=[1],
    )
    assert pad_batch(model, {"input_ids": [[4, 5, 6]]})[0]["input_ids"].tolist() == [[4, 5, 6, 1, 1, 1, 1, 1]]


def test_time_may_come_before_the_batch():
    model = parse(
        """(float[T,N,4] x, int32[N] lens) => (float[T,1,N,3] y) { y = GRU<hidden_size=3>(x, w, r, "", lens) }""",
        w=normal(1, 9, 4),
        r=normal(1, 9, 3),
    )
    feed = {"x": normal(5, 3, 4), "lens": np.array([5, 2, 3], np.int32)}
    padded, unpad = pad_batch(model, feed)
    assert padded["x"].shape == (8, 3, 4)
    assert_harmless(model, feed, padded, unpad)


def test_an_output_that_grows_by_a_stride_is_cut_to_its_own_length():
    model = parse(
        "(float[N,T] x, float[N,T] mask) => (float[N,S] y) { k = Mul(x, mask) y = Slice(k, zero, end, one, two) }",
        **{"zero": [0], "end": [999], "one": [1], "two": [2]},
    )
    for length in (7, 3, 6):
        feed = {"x": normal(1, length), "mask": np.ones((1, length), np.float32)}
        padded, unpad = pad_batch(model, feed)
        assert padded["x"].shape == (1, 8)
        assert_harmless(model, feed, padded, unpad)


@pytest.mark.parametrize("axes", ["bytes", ["bytes"], 2, {"token_bytes": -1}, {"token_bytes": [2]}])
def test_axes_and_multiple_can_be_chosen(axes):
    assert pad_batch(byte_lstm(), byte_data(), axes=axes, multiple=32)[0]["token_bytes"].shape == (6, 5, 32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axes": "words"}, "named ones are: batch, bytes, tokens"),
        ({"axes": "batch"}, "never padded"),
        ({"axes": {"token_byte": 2}}, "Did you mean 'token_bytes'"),
        ({"multiple": 0}, "1 or more"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(InputError, match=message):
        pad_batch(byte_lstm(), byte_data(), **options)
