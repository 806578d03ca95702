"""What only an NVIDIA GPU can show."""

import numpy as np
import pytest

from onnx_fp16 import OptimizationConfig, VerificationError, verify
from tests.cuda.models import CASES
from tests.kit import parse, save

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("real_gpu")]
ON_CUDA = OptimizationConfig(provider="cuda")


@pytest.mark.parametrize("name", CASES)
def test_what_passes_in_simulation_passes_on_cuda(convert, name):
    (model, feed), settings = CASES[name]
    converted, _ = convert(model, [feed], **settings)
    report = verify(model, converted, ON_CUDA, samples=[feed])
    assert (report.verdict, report.method) == ("passed", "cuda")


def test_auto_converts_on_cuda(convert):
    (model, feed), _ = CASES["transformer"]
    _, report = convert(model, [feed], provider="auto")
    assert (report.verdict, report.method, report.fp16_flop_share) == ("passed", "cuda", 1)
    assert report.error > 0


def test_an_overflow_that_the_cpu_provider_hides_fails():
    reference, candidate = (
        parse(f"({kind}[4] x) => ({kind}[4] y) {{ square = Mul(x, x)  y = Div(square, x) }}")
        for kind in ("float", "float16")
    )
    with pytest.raises(VerificationError) as failure:
        verify(reference, candidate, ON_CUDA, samples=[{"x": np.full(4, 300, np.float32)}])
    assert failure.value.report.method == "cuda"
    assert not np.isfinite(failure.value.report.error)


def test_doctor_finds_cuda(cli):
    assert "will run on CUDA" in cli("doctor")[1]


def test_benchmark_times_on_cuda_by_default(cli, convert, tmp_path):
    (model, _), _ = CASES["convnet"]
    files = save(model, tmp_path / "fp32.onnx"), save(convert(model, verify=False)[0], tmp_path / "fp16.onnx")
    status, text, _ = cli("benchmark", *files)
    assert status == 0
    assert "With I/O binding" in text
    assert "mean nothing" not in text
