"""A saved plan gives the same precisions to new weights of the same graph."""

import json

import numpy as np
import pytest

from onnx_fp16 import InputError, OptimizationConfig, VerificationError, optimize
from tests.kit import matrix, normal, parse, runs_in, save, stored

FEED = {"x": normal(8, 48)}


def model(seed=0, wave="Sin", last_scale=1.0):
    """It needs repair for its wave, and a rescaled product for its large values."""
    return parse(
        f"""(float[N,48] x) => (float[N,48] y, float[N,48] large) {{
            [angle] a = MatMul(x, w)
            [wave] s = {wave}(a)
            [mix] h = MatMul(s, v)
            [last] y = MatMul(h, u)
            [grow] large = MatMul(h, big)
        }}""",
        w=matrix(seed=seed) * 200,
        v=matrix(seed=seed + 1),
        u=matrix(seed=seed + 2) * last_scale,
        big=matrix(seed=seed + 3) * 2e4,
    )


@pytest.fixture
def plan(tmp_path):
    config = OptimizationConfig(provider="simulated", save_plan=tmp_path / "plan.json")
    assert optimize(model(), tmp_path / "searched.onnx", config, samples=[FEED]).repair_runs
    return tmp_path / "plan.json"


def edited(plan, change):
    content = json.loads(plan.read_text())
    change(content, content["graphs"]["model"])
    plan.write_text(json.dumps(content), encoding="utf-8-sig")
    return plan


def test_a_plan_gives_the_same_bytes_with_no_model_run(plan, cli, tmp_path):
    source = save(model(), tmp_path / "source.onnx")
    assert cli("optimize", source, "-o", tmp_path / "again.onnx", "--plan", plan, "--no-verify")[0] == 0
    assert (tmp_path / "again.onnx").read_bytes() == (tmp_path / "searched.onnx").read_bytes()


def test_each_decision_has_its_reason(plan):
    content = json.loads(plan.read_text())
    graph = content["graphs"]["model"]
    assert content["plan_version"] == 1
    assert "alone gives an error" in next(entry for entry in graph["kept_fp32"] if entry["node"] == "angle")["reason"]
    assert [entry["node"] for entry in graph["rescaled"]] == ["grow"]


def test_new_weights_get_the_same_precisions_without_a_search_and_are_verified(plan, convert):
    converted, report = convert(model(seed=10), [FEED], plan=plan)
    assert (report.verdict, report.repair_runs) == ("passed", 0)
    assert runs_in(converted, "angle") + runs_in(converted, "mix") == ["float", "float16"]


def test_a_plan_that_is_not_enough_fails_and_is_not_repaired(plan, convert):
    with pytest.raises(VerificationError) as failure:
        convert(model(), [FEED], plan=edited(plan, lambda _, graph: graph["kept_fp32"].clear()))
    assert failure.value.report.repair_runs == 0


def test_a_plan_for_another_graph_names_the_first_difference(plan, convert):
    with pytest.raises(InputError, match=r"another graph.*Sin.*Cos|another graph.*Cos.*Sin"):
        convert(model(wave="Cos"), plan=plan, verify=False)


def test_a_weight_that_outgrew_its_decision_is_not_written_as_infinity(plan, convert):
    converted, report = convert(model(last_scale=1e7), plan=plan, verify=False)
    assert all(np.isfinite(values).all() for values in stored(converted).values())
    assert "no longer fits the weights" in report.warnings[0]


def test_a_decision_that_was_added_by_hand_is_followed(plan, convert):
    converted, _ = convert(model(), [FEED], plan=edited(plan, lambda _, g: g["kept_fp32"].append({"output": "y"})))
    assert runs_in(converted, "last") == ["float"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda plan, _: plan.update(plan_version=2), "this release reads 1"),
        (lambda _, graph: graph["kept_fp32"].append({"output": "larg"}), "Did you mean 'large'"),
        (lambda _, graph: graph["kept_fp32"].append({"output": "large"}), "two decisions"),
        (lambda _, graph: graph["kept_fp32"][0].update(weights="int8"), "int8"),
        (lambda _, graph: graph["rescaled"][0].update(weight_shift=1.5), "weight_shift"),
        (lambda _, graph: graph["fusions"].update(Atention=1), "Did you mean 'Attention'"),
        (lambda _, graph: graph.update(kept=[]), "unknown field `kept`"),
    ],
)
def test_a_wrong_edit_is_named(plan, convert, change, message):
    with pytest.raises(InputError, match=message):
        convert(model(), plan=edited(plan, change), verify=False)


def test_a_setting_that_contradicts_the_plan_is_refused(plan, convert):
    with pytest.raises(InputError, match="optimization_level is 2, but the plan"):
        convert(model(), plan=plan, optimization_level=2)


def test_the_time_limit_ends_the_search_with_the_best_so_far(convert):
    _, report = convert(model(), [FEED], time_limit=0, keep_failed=True, tolerance=0.2)
    assert report.repair_runs == 0
    assert any("--time-limit" in note for note in report.notes)


@pytest.mark.parametrize(
    ("saved", "flags"),
    [
        ({"half_type": "bfloat16"}, ["--half-type", "float16"]),
        ({"target": "webgpu"}, ["--target", "cuda"]),
        ({"keep_io_types": False}, ["--keep-io-types"]),
    ],
)
def test_a_flag_that_contradicts_the_plan_is_refused_even_if_it_gives_the_default(convert, cli, tmp_path, saved, flags):
    convert(model(), verify=False, save_plan=tmp_path / "plan.json", **saved)
    source = save(model(), tmp_path / "source.onnx")
    line = ["optimize", source, "-o", tmp_path / "out.onnx", "--no-verify", "--plan", tmp_path / "plan.json"]
    status, _, errors = cli(*line, *flags)
    assert (status, "but the plan" in errors) == (2, True)
    assert cli(*line)[0] == 0


@pytest.mark.parametrize("setting", [{"op_block_list": ["MatMul"]}, {"node_block_list": ["la*"]}, {"fp16": False}])
def test_a_setting_that_was_edited_into_the_plan_is_obeyed(plan, convert, setting):
    converted, _ = convert(model(), [FEED], plan=edited(plan, lambda content, _: content["settings"].update(setting)))
    assert runs_in(converted, "last") == ["float"]


@pytest.mark.parametrize("setting", [{"half_type": "bfloat16"}, {"target": "webgpu"}])
def test_a_setting_on_which_the_decisions_rest_cannot_be_edited(plan, convert, setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        convert(model(), [FEED], plan=edited(plan, lambda content, _: content["settings"].update(setting)))


@pytest.mark.parametrize(("first", "second"), [(1, 1.001), (1.001, 1)])
def test_a_plan_holds_whether_or_not_two_weights_are_equal(convert, tmp_path, first, second):
    def two_heads(ratio):
        text = """(float[N,48] x) => (float[N,48] y) {
            a = MatMul(x, w)  b = MatMul(x, v)  c = Exp(a)  d = Exp(b)  e = Add(c, d)  y = Log(e) }"""
        return parse(text, w=matrix() * 12, v=matrix() * 12 * np.float32(ratio))

    convert(two_heads(first), [FEED], save_plan=tmp_path / "plan.json")
    converted, report = convert(two_heads(second), [FEED], plan=tmp_path / "plan.json")
    assert (report.verdict, set(runs_in(converted, "Exp"))) == ("passed", {"float"})


def test_a_plan_is_saved_only_if_the_model_is_written(tmp_path):
    settings = {"provider": "simulated", "repair": False, "save_plan": tmp_path / "plan.json"}
    for keep_failed in (False, True):
        with pytest.raises(VerificationError):
            optimize(
                model(), tmp_path / "out.onnx", OptimizationConfig(keep_failed=keep_failed, **settings), samples=FEED
            )
        assert (tmp_path / "plan.json").exists() == (tmp_path / "out.onnx").exists() == keep_failed
