import pytest

from onnx_fp16 import InputError, OptimizationConfig, evaluate, optimize, verify
from tests.kit import dense


@pytest.mark.parametrize(
    ("target", "provider"), [("webgpu", "cuda"), ("tensorrt", "cuda"), ("tensorrt", "webgpu"), ("cuda", "webgpu")]
)
def test_a_provider_that_does_not_fit_the_target_is_bad_input(target, provider, tmp_path):
    (model, feed), config = dense(), OptimizationConfig(target=target, provider=provider)
    for call, second in ((optimize, tmp_path / "out.onnx"), (verify, model), (evaluate, feed)):
        with pytest.raises(InputError, match=f"The {provider} provider shows nothing about a file for"):
            call(model, second, config)
