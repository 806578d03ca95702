"""Small task models, and data for them."""

import json

import numpy as np
import pytest

from onnx_fp16 import OptimizationConfig
from tests.kit import matrix, normal, parse, run, save

SIMULATED = OptimizationConfig(provider="simulated")
FP32 = OptimizationConfig(provider="simulated", fp16=False)
UNCHECKED = OptimizationConfig(provider="simulated", verify=False)
WORDS = ["[PAD]", "[UNK]", "good", "fine", "bad", "dull", "film", "é"]


def classifier(batch="N", tail="logits = Identity(z)", output="logits"):
    return parse(f"(float[{batch},16] x) => (float[{batch},5] {output}) {{ z = MatMul(x, w) {tail} }}", w=matrix(16, 5))


def labelled(rows=50):
    """Feeds for `classifier` with labels of which it gets all but every fifth right, and its logits."""
    x = normal(rows, 16)
    logits = x @ matrix(16, 5)
    return {"x": x, "labels": (logits.argmax(1) + (np.arange(rows) % 5 == 0)) % 5}, logits


def overflowing():
    """`classifier` but for a detour through values that fp16 cannot hold."""
    return parse(
        """(float[N,16] x) => (float[N,5] logits) {
            h = MatMul(x, up)
            g = MatMul(h, up)
            k = MatMul(g, down)
            logits = MatMul(k, w)
        }""",
        up=np.eye(16, dtype=np.float32) * 200,
        down=np.eye(16, dtype=np.float32) / 4000,
        w=matrix(16, 5) / 10,
    )


def byte_lstm():
    """An LSTM over the bytes of each token, then the mean over tokens, into 5 classes."""
    return parse(
        """(int64[batch,tokens,bytes] token_bytes, int32[batch,tokens] byte_lengths, int64[batch] lengths)
            => (float[batch,classes] logits) {
            size = Shape(token_bytes)
            lead = Slice(size, zero, two)
            width = Slice(size, two, three)
            flat_size = Concat<axis=0>(rest, width)
            flat = Reshape(token_bytes, flat_size)
            embedded = Gather(table, flat)
            steps = Transpose<perm=[1,0,2]>(embedded)
            counts = Reshape(byte_lengths, rest)
            all, last = LSTM<hidden_size=12>(steps, w, r, "", counts)
            word_size = Concat<axis=0>(lead, rest)
            words = Reshape(last, word_size)
            count = Gather(size, unit)
            places = Range(origin, count, unit)
            limits = Unsqueeze(lengths, one)
            inside = Less(places, limits)
            weights = Cast<to=1>(inside)
            row = Unsqueeze(weights, one)
            summed = MatMul(row, words)
            total = Squeeze(summed, one)
            divisor = Cast<to=1>(limits)
            mean = Div(total, divisor)
            logits = MatMul(mean, head)
        }""",
        table=normal(256, 8),
        w=normal(1, 48, 8, scale=0.4),
        r=normal(1, 48, 12, scale=0.4),
        head=normal(12, 5, scale=2),
        **{"origin": 0, "unit": 1, "zero": [0], "one": [1], "two": [2], "three": [3], "rest": [-1]},
    )


def byte_data(rows=6, tokens=5):
    rng = np.random.default_rng(0)
    return {
        "token_bytes": rng.integers(1, 256, (rows, tokens, 13)),
        "byte_lengths": rng.integers(1, 14, (rows, tokens)).astype(np.int32),
        "lengths": rng.integers(1, tokens + 1, rows),
        "soft_labels": rng.dirichlet(np.ones(5), rows).astype(np.float32),
    }


def encoder(pool="pooled = ReduceSum<keepdims=0>(hidden, one)", axes="batch,tokens", mask_axes=None, table=None):
    """Word vectors, masked, and their sum as two logits: how bad and how good the words are."""
    moods = np.array([[3, 1], [0, 0], [0, 2], [0, 1], [2, 0], [1, 0], [0.1, 0], [0, 4]], np.float32)
    return parse(
        f"""(int64[{axes}] input_ids, int64[{mask_axes or axes}] attention_mask)
            => (float[{axes},2] hidden, float[?,2] logits) {{
            words = Gather(table, input_ids)
            weights = Cast<to=1>(attention_mask)
            column = Unsqueeze(weights, two)
            hidden = Mul(words, column)
            {pool}
            logits = Identity(pooled)
        }}""",
        table=moods if table is None else table,
        one=[1],
        two=[2],
    )


def tokens(length=5):
    mask = np.ones((2, length), np.int64)
    mask[1, -2:] = 0
    return {"input_ids": np.random.default_rng(length).integers(2, 8, (2, length)), "attention_mask": mask}


def inputs(data):
    return {name: value for name, value in data.items() if "label" not in name}


def log_softmax(scores):
    shifted = scores.astype(np.float64) - scores.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def logits_of(model, data):
    return run(model, inputs(data))[-1]


def text_folder(folder, model=None, names=("Negative", "Positive")):
    """A folder with `onnx/model.onnx` and a tokenizer of `WORDS`. Returns the graph's path."""
    pytest.importorskip("transformers", reason="needs the export extra")
    import tokenizers

    (folder / "onnx").mkdir(parents=True)
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "[PAD]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps({"id2label": dict(enumerate(names))}))
    return save(model or encoder(), folder / "onnx" / "model.onnx")


def ctc_folder(folder):
    """Each 800 samples are one frame, whose level is the number of its token."""
    transformers = pytest.importorskip("transformers", reason="needs the export extra")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.json").write_text(json.dumps({"<pad>": 0, "|": 1, "a": 2, "b": 3, "<unk>": 4}))
    transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json")).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained(folder)
    text = """(float[N,T] input_values) => (float[N,F,4] logits) {
        frames = Reshape(input_values, shape)  level = MatMul(frames, w)  off = Sub(level, tokens)
        far = Abs(off)  logits = Neg(far)
    }"""
    weights = np.full((800, 4), 10 / 800, np.float32)
    save(parse(text, shape=[0, -1, 800], w=weights, tokens=[0.0, 1.0, 2.0, 3.0]), folder / "model.onnx")
