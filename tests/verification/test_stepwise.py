"""A model whose outputs come back as inputs is verified that way."""

import numpy as np
import pytest

from onnx_fp16 import OptimizationConfig, VerificationError, verify
from onnx_fp16.testing import simulated_session
from tests.kit import matrix, normal, parse, runs_in


def running_mean(given="a", returned="b"):
    text = f"""(float[1,48] x, float[1,48] {given}) => (float[1,48] {returned}) {{
        h = MatMul(x, w) old = Mul({given}, decay) new = Mul(h, rate) {returned} = Add(old, new) }}"""
    feeds = [{"x": normal(1, 48, seed=seed), given: normal(1, 48, seed=seed + 9)} for seed in range(2)]
    return parse(text, w=matrix(), decay=0.999, rate=0.001), feeds


def test_a_state_that_stalls_fails_though_no_name_speaks_of_one(convert):
    source, feeds = running_mean()
    candidate, _ = convert(source, verify=False, op_allow_list=["Mul", "Add"])
    with pytest.raises(VerificationError, match="steps with 'b' fed back to 'a'") as raised:
        verify(source, candidate, OptimizationConfig(provider="simulated"), samples=feeds)
    assert raised.value.report.error < 1e-3


def test_repair_keeps_the_update_in_fp32_and_the_layer_in_fp16(convert):
    source, feeds = running_mean()
    model, report = convert(source, feeds)
    assert (runs_in(model, "MatMul"), report.stepwise[0].states) == (["float16"], {"a": "b"})
    feed = {"x": feeds[0]["x"], "a": np.zeros((1, 48), np.float32)}
    with simulated_session(model) as session:
        for _ in range(3000):
            feed["a"] = session.run(None, feed)[0]
    np.testing.assert_allclose(feed["a"], feed["x"] @ matrix() * (1 - 0.999**3000), atol=5e-3)


def test_a_recurrent_operators_states_are_paired_by_the_graph(convert):
    text = """(float[1,1,8] x, float[1,1,8] p, float[1,1,8] q) => (float[1,1,1,8] y, float[1,1,8] s, float[1,1,8] r) {
        y, r, s = LSTM<hidden_size=8>(x, w, u, "", "", p, q) }"""
    source = parse(text, w=normal(1, 32, 8, scale=0.3), u=normal(1, 32, 8, scale=0.3, seed=1))
    _, report = convert(source, {name: normal(1, 1, 8, seed=seed) for seed, name in enumerate("xpq")})
    (rollout,) = report.stepwise
    assert (rollout.states, rollout.steps > 2000) == ({"p": "r", "q": "s"}, True)


def test_a_residual_block_with_two_inputs_is_not_taken_for_a_cell(convert):
    text = "(float[1,48] a, float[1,48] b) => (float[1,48] y) { s = Add(a, b) h = MatMul(s, w) y = Add(h, a) }"
    _, report = convert(parse(text, w=matrix()), {"a": normal(1, 48), "b": normal(1, 48, seed=1)})
    assert report.stepwise == []


def decoder(fading=1.0):
    """Each token is mixed with the mean of all so far. With `fading`, the cache loses a little at each step."""
    text = """(int64[1,T] input_ids, float[1,P,48] memory) => (float[1,T,100] logits, float[1,?,48] longer) {
        e = Gather(table, input_ids) old = Mul(memory, fading) longer = Concat<axis=1>(old, e)
        context = ReduceMean<axes=[1]>(longer) h = Add(e, context) logits = MatMul(h, head) }"""
    if fading == 1:
        text = text.replace("Mul(memory, fading)", "Identity(memory)")
    return parse(text, table=normal(100, 48), head=matrix(48, 100), fading=fading)


PROMPT = {"input_ids": np.int64([[5, 9, 2]]), "memory": np.zeros((1, 0, 48), np.float32)}


def test_a_decoder_is_fed_the_reference_tokens_and_its_agreement_is_reported(convert):
    (rollout,) = convert(decoder(), PROMPT)[1].stepwise
    assert (rollout.steps, rollout.top1_agreement) == (32, 1)
    assert 0 < rollout.kl_divergence < 1e-5


def test_a_cache_that_goes_wrong_only_after_the_prompt_fails():
    with pytest.raises(VerificationError, match="32 decoded tokens"):
        verify(decoder(), decoder(fading=0.98), OptimizationConfig(provider="simulated"), samples=PROMPT)
