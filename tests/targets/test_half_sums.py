"""The targets that hold a running sum in fp16."""

import json

import numpy as np
import pytest

from onnx_fp16 import InputError, OptimizationConfig, VerificationError, verify
from onnx_fp16.export.layout import write_companions
from onnx_fp16.runtime import engine
from onnx_fp16.storage.folder import ModelFolder
from tests.kit import matrix, nodes, normal, parse, run, runs_in, stored
from tests.targets.traps import TRAPS, cancelling_halves, long_layers, pooled_image


def verdict(source, candidate, feed, target):
    try:
        return verify(source, candidate, OptimizationConfig(target=target, provider="simulated"), samples=feed).verdict
    except VerificationError as error:
        return error.report.verdict


@pytest.mark.parametrize(
    ("trap", "target"),
    [*((trap, "webgpu") for trap in TRAPS if trap != "long_layers"), ("pooled_image", "arm64"), ("erf_near_zero", "arm64"), ("cancelling_halves", "arm64")],
)  # fmt: skip
def test_what_is_right_on_cuda_fails_there_and_is_mended(convert, trap, target):
    model, feed = TRAPS[trap]()
    for_cuda, _ = convert(model, feed)
    assert verdict(model, for_cuda, feed, target) == "failed"
    assert convert(model, feed, target=target)[1].fp32_weights == []


def test_a_running_sum_far_above_its_result_fails_for_tensorrt(convert, monkeypatch):
    monkeypatch.setattr(engine, "builder_version", lambda: None)
    model, feed = cancelling_halves()
    plain, _ = convert(model, verify=False)
    assert [verdict(model, plain, feed, target) for target in ("cuda", "tensorrt")] == ["passed", "failed"]


@pytest.mark.parametrize("target", ["webgpu", "arm64"])
def test_long_sums_stay_in_fp16_in_parts(convert, target):
    model, feed = long_layers()
    converted, report = convert(model, feed, target=target)
    assert (report.fp16_flop_share, sorted(report.partial_sums.values())) == (1, [5, 8])
    assert report.widened_weight_share < 1e-3 and report.error < 5e-3
    assert report.loaded_weight_bytes == pytest.approx(report.bytes_before / 2, rel=0.02)
    np.testing.assert_allclose(run(converted, feed)[0], run(model, feed)[0], atol=5e-3)


@pytest.mark.parametrize("opset", [9, 13, 21])
def test_a_shared_weight_is_stored_once_though_its_sums_are_split(convert, opset):
    text = "(float[N,T,512] x) => (float[N,T,512] y) { h = MatMul(x, w) y = MatMul(h, w) }"
    model, feed = parse(text, opset, w=matrix(512, 512)), {"x": normal(2, 3, 512)}
    converted, report = convert(model, feed, target="webgpu")
    assert (len(report.partial_sums), report.fp16_flop_share) == (2, 1)
    assert [array.dtype for array in stored(converted).values() if array.size > 100] == [np.float16]


def test_a_plan_repeats_the_parts_and_refuses_impossible_ones(convert, tmp_path):
    (model, feed), path = long_layers(), tmp_path / "plan.json"
    first, _ = convert(model, feed, target="webgpu", save_plan=path)
    assert convert(model, plan=path, verify=False)[0] == first
    plan = json.loads(path.read_text())
    plan["graphs"]["model"]["partial_sums"]["y"] = 7
    path.write_text(json.dumps(plan))
    with pytest.raises(InputError, match="adds 'y' up in 7 parts"):
        convert(model, plan=path)


def test_a_plan_that_has_a_faulty_kernel_in_fp16_still_gives_a_right_file(convert, tmp_path):
    (model, feed), path = pooled_image(), tmp_path / "plan.json"
    convert(model, feed, target="webgpu", save_plan=path)
    plan = json.loads(path.read_text())
    graph = plan["graphs"]["model"]
    graph["kept_fp32"] = [entry for entry in graph["kept_fp32"] if entry["op"] != "Clip"]
    del graph["partial_sums"]
    path.write_text(json.dumps(plan))
    assert runs_in(convert(model, feed, plan=path)[0], "Clip") == ["float"]


def test_a_margin_never_costs_the_share_that_is_demanded(convert):
    body = " ".join(f"m{at} = MatMul(h{at}, w{at}) h{at + 1} = Tanh(m{at})" for at in range(8))
    weights = {f"w{at}": matrix(251, 251, seed=at) for at in range(8)}  # A prime number of terms cannot be split.
    model, feed = parse(f"(float[N,251] h0) => (float[N,251] h8) {{ {body} }}", **weights), {"h0": normal(8, 251)}
    plain = convert(model, feed, target="webgpu", repair=False, probes=False)[1]
    settings = {"target": "webgpu", "probes": False, "tolerance": plain.error * 1.2}
    assert convert(model, feed, **settings)[1].fp16_flop_share > 0.7
    assert convert(model, feed, min_fp16_share=0.95, **settings)[1].fp16_flop_share == 1


def test_a_pool_that_arm64_could_not_load_stays_in_fp32(convert):
    text = "(float[1,4,8,8] x) => (float[1,4,7,7] y) { c = Conv(x, w) p = AveragePool<kernel_shape=[2,2]>(c) y = Conv(p, w) }"
    found = (convert(parse(text, opset, 9, w=normal(4, 4, 1, 1)), target="arm64")[0] for opset in (18, 19))
    assert [runs_in(model, "AveragePool") for model in found] == [["float16"], ["float"]]


def test_a_convolution_names_its_kernel_for_jsep(convert):
    converted, _ = convert(*pooled_image(), target="webgpu")
    assert [[each.name for each in node.attribute] for node in nodes(converted, "Conv")] == [["kernel_shape"]] * 2


def test_no_device_of_transformers_js_overrules_the_written_type(tmp_path):
    own = {
        "device_config": {"webgpu": {"dtype": "q4", "use_external_data_format": True, "free_dimension_overrides": {}}}
    }
    for name in ("source", "out"):
        (tmp_path / name).mkdir()
    (tmp_path / "source/config.json").write_text(json.dumps({"transformers.js_config": own}))
    graphs = ["onnx/model_fp16.onnx"]
    write_companions(ModelFolder(tmp_path / "source", "source"), tmp_path / "out", graphs, OptimizationConfig())
    written = json.loads((tmp_path / "out/config.json").read_text())["transformers.js_config"]
    assert (written["dtype"], written["device_config"]) == ("fp16", {"webgpu": {"free_dimension_overrides": {}}})


@pytest.mark.parametrize("op", ["Clip", "ThresholdedRelu", "Sinh", "Cosh", "Asinh", "Atanh"])
def test_an_operator_that_a_browser_gets_wrong_stays_in_fp32_and_fails_in_fp16(convert, op):
    source = parse(
        f"(float[N,48] x) => (float[N,48] y) {{ h = MatMul(x, w) a = {op}(h) y = MatMul(a, w) }}", w=matrix()
    )
    feed = {"x": normal(4, 48, scale=1 if op == "ThresholdedRelu" else 0.2)}
    assert runs_in(convert(source, target="webgpu", verify=False)[0], op) == ["float"]
    forced, _ = convert(source, verify=False, op_allow_list=[op])
    assert (runs_in(forced, op), verdict(source, forced, feed, "webgpu")) == (["float16"], "failed")
