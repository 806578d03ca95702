import numpy as np
import pytest

from onnx_fp16 import OptimizationConfig, VerificationError, verify
from onnx_fp16.runtime.providers import check_health
from tests.cuda.models import CASES
from tests.kit import normal, parse, runs_in, stored

TERMS = 16384


@pytest.fixture(params=["simulated", "webgpu"])
def provider(request):
    if request.param == "webgpu" and (problem := check_health("webgpu").problem):
        pytest.skip(f"no WebGPU provider: {problem}")
    return request.param


def long_sum():
    """All its terms are positive, so that a sum in fp16 soon stops growing."""
    weights = np.abs(normal(TERMS, 8)) / 64
    model = parse(f"(float[N,{TERMS}] x) => (float[N,8] y) {{ [sum] y = MatMul(x, w) }}", w=weights)
    return model, [{"x": np.abs(normal(16, TERMS))}]


def test_a_long_sum_that_is_right_on_cuda_is_wrong_there(convert, provider):
    model, feeds = long_sum()
    for_cuda, _ = convert(model, feeds)
    with pytest.raises(VerificationError):
        verify(model, for_cuda, OptimizationConfig(target="webgpu", provider=provider), samples=feeds)


def test_a_long_sum_is_made_in_fp32_from_fp16_weights(convert, provider):
    converted, report = convert(*long_sum(), target="webgpu", provider=provider)
    assert (report.verdict, report.method, report.target) == ("passed", provider, "webgpu")
    assert (runs_in(converted, "sum"), stored(converted)["w"].dtype) == (["float"], np.float16)


@pytest.mark.parametrize("name", ["transformer", "convnet", "grid_sample", "eye_like", "batch_norm", "rms_norm"])
def test_no_node_falls_to_the_cpu_that_did_not_in_fp32(convert, name):
    if problem := check_health("webgpu").problem:
        pytest.skip(f"no WebGPU provider: {problem}")
    (model, feed), _ = CASES[name]
    reports = (convert(model, [feed], target="webgpu", provider="auto", fp16=half)[1] for half in (False, True))
    before, after = ([node for node in report.cpu_nodes if not node.endswith("(Cast)")] for report in reports)
    assert len(after) <= len(before)
