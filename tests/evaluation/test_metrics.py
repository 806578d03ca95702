import numpy as np
import pytest

from onnx_fp16 import InputError, VerificationError, evaluate
from onnx_fp16.testing import simulated_session
from tests.evaluation.models import FP32, UNCHECKED, classifier, labelled, log_softmax, overflowing, tokens
from tests.kit import matrix, normal, parse

DATA, LOGITS = labelled()
LABELS = DATA["labels"]
BIGRAMS = normal(8, 8)


def scored(model, data, *metrics, **options):
    result = evaluate(model, data, FP32, metrics=metrics or None, batch_size=7, **options)
    return {name: score["fp32"] for name, score in result.metrics.items()}


def f1(number):
    hits = ((LOGITS.argmax(1) == number) & (number == LABELS)).sum()
    precision, recall = hits / (LOGITS.argmax(1) == number).sum(), hits / (number == LABELS).sum()
    return 2 * precision * recall / (precision + recall)


def per_token(table):
    return parse(
        f"""(int64[N,T] input_ids, int64[N,T] attention_mask) => (float[N,T,{table.shape[1]}] logits) {{
            logits = Gather(table, input_ids)
        }}""",
        table=table,
    )


@pytest.mark.parametrize("tail", ["y = Identity(z)", "y = Softmax(z)", "y = LogSoftmax(z)"])
def test_logits_and_probabilities_give_the_textbook_figures(tail):
    soft, logs = np.random.default_rng(0).dirichlet(np.ones(5), 50), log_softmax(LOGITS)
    expected = {
        "accuracy": 0.8,
        "accuracy@3": (np.argsort(-LOGITS)[:, :3] == LABELS[:, None]).any(1).mean(),
        "f1": np.mean([f1(number) for number in range(5)]),
        "f1@1": f1(1),
        "perplexity": np.exp(-logs[range(50), LABELS].mean()),
        "kl": (soft * (np.log(soft) - logs)).sum(1).mean(),
    }
    model = classifier(tail=tail, output="y")
    assert scored(model, DATA | {"soft_labels": soft}, *expected) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("labels", [np.eye(5)[LABELS], LABELS[:, None], LABELS.astype(float), LABELS.astype(str)])
def test_labels_may_be_one_hot_a_column_floats_or_text(labels):
    assert scored(classifier(), DATA | {"labels": labels}, "accuracy") == {"accuracy": 0.8}


@pytest.mark.parametrize("op", ["Identity", "Sigmoid"])
def test_one_score_decides_between_two_classes(op):
    model = parse(f"(float[N,16] x) => (float[N] y) {{ z = MatMul(x, w) y = {op}(z) }}", w=matrix(16, 5)[:, 0])
    assert scored(model, DATA | {"labels": LOGITS[:, 0] > 0}, "accuracy") == {"accuracy": 1}


def test_an_output_may_be_the_class_itself():
    model = parse(
        "(float[N,16] x) => (int64[N] y) { z = MatMul(x, w) y = ArgMax<axis=1, keepdims=0>(z) }", w=matrix(16, 5)
    )
    assert scored(model, DATA)["accuracy"] == 0.8


def test_tokens_count_unless_masked_or_ignored():
    table, feed = normal(8, 3), tokens()
    labels = table[feed["input_ids"]].argmax(-1)
    labels[0, 0], labels[0, 1], labels[1, -1] = -100, (labels[0, 1] + 1) % 3, 99
    assert scored(per_token(table), feed | {"labels": labels}, "accuracy") == {"accuracy": 6 / 7}


@pytest.mark.parametrize("with_labels", [False, True])
def test_perplexity_is_of_the_next_real_token(with_labels):
    feed = tokens()
    ids = feed["input_ids"]
    logs = [log_softmax(BIGRAMS)[row[at], row[at + 1]] for row in (ids[0], ids[1, :3]) for at in range(len(row) - 1)]
    found = scored(per_token(BIGRAMS), feed | ({"labels": ids} if with_labels else {}), "perplexity")
    assert found["perplexity"] == pytest.approx(np.exp(-np.mean(logs)))


def test_cosine_and_neighbours_match_a_direct_count(convert):
    # Beside so large an offset, fp16 keeps only a few bits of each embedding.
    model = parse(
        "(float[N,16] x) => (float[N,16] embedding) { h = MatMul(x, w) g = Add(h, c) embedding = Sub(g, d) }",
        w=matrix(16, 16),
        c=np.full(16, 1024, np.float32),
        d=np.full(16, 1024, np.float32),
    )
    half, x = convert(model, verify=False)[0], normal(60, 16)
    with simulated_session(half) as session:
        pair = x @ matrix(16, 16), session.run(None, {"x": x})[0]
    units = [values / np.linalg.norm(values, axis=1, keepdims=True) for values in pair]
    nearest = [np.argsort(-unit @ unit.T)[:, 1:6] for unit in units]
    overlap = np.mean([len(set(a) & set(b)) / 5 for a, b in zip(*nearest, strict=True)])
    found = evaluate(model, {"x": x}, UNCHECKED, metrics=["cosine", "neighbours@5"]).metrics
    assert found["neighbours@5"]["fp16"] == pytest.approx(overlap) and overlap < 0.95
    assert found["cosine"]["fp16"] == pytest.approx((units[0] * units[1]).sum(1).mean())


def test_copies_of_a_row_are_equally_good_neighbours():
    model = parse("(float[N,16] x) => (float[N,16] y) { y = MatMul(x, w) }", w=matrix(16, 16))
    found = evaluate(model, {"x": np.tile(normal(3, 16), (20, 1))}, UNCHECKED).metrics
    assert (list(found), found["neighbours"]["fp16"]) == (["cosine", "neighbours", "relative_error"], 1)


def test_an_embedding_that_overflows_is_near_nothing():
    result = evaluate(overflowing(), DATA, UNCHECKED, metrics=["cosine", "neighbours"])
    intact = 1 - result.non_finite_rows["fp16"] / 50
    assert result.metrics["cosine"]["fp16"] == pytest.approx(intact, abs=1e-4)
    assert result.metrics["neighbours"]["fp16"] <= intact < 0.5


def test_a_function_gets_all_outputs_and_labels(tmp_path):
    def margin(outputs, labels):
        return np.median(outputs[range(len(labels)), labels])

    (tmp_path / "mine.py").write_text("def rows(outputs, labels):\n    return len(outputs)")
    found = scored(classifier(), DATA, margin, f"{tmp_path}/mine.py:rows")
    assert found == pytest.approx({"margin": margin(LOGITS, LABELS), "rows": 50})


def test_a_function_may_say_that_lower_is_better():
    def invalid(outputs, labels):
        return np.isnan(outputs).mean()

    assert evaluate(overflowing(), DATA, UNCHECKED, metrics={"nan": invalid}, max_drop=0).verdict == "passed"
    invalid.higher_is_better = False
    with pytest.raises(VerificationError, match="nan is worse"):
        evaluate(overflowing(), DATA, UNCHECKED, metrics={"nan": invalid}, max_drop=0)


@pytest.mark.parametrize(
    ("changes", "metric", "message"),
    [
        ({}, "acuracy", "Did you mean 'accuracy'"),
        ({}, "accuracy@0", "1 or more"),
        ({}, "agreement", "nothing to measure"),
        ({}, lambda outputs, labels: outputs, "must return a number"),
        ({"labels": LABELS + 1}, "accuracy", r"item 0\[\d+\]: the label '5' is no class"),
        ({"labels": LABELS - 1}, "accuracy", "'-1' is no class"),
        ({"labels": LABELS + 0.5}, "accuracy", "is no class"),
        ({"labels": LABELS[:-1]}, "accuracy", "inputs have 50 rows"),
        ({"soft_labels": LOGITS}, "kl", "sum to 1"),
        ({"soft_labels": np.full((50, 8), 1 / 8)}, "kl", "has 5 classes"),
    ],
)
def test_what_does_not_fit_is_named(changes, metric, message):
    with pytest.raises(InputError, match=message):
        scored(classifier(), DATA | changes, metric)


def test_accuracy_without_labels_says_where_they_go():
    with pytest.raises(InputError, match="needs labels"):
        scored(classifier(), {"x": DATA["x"]}, "accuracy")
