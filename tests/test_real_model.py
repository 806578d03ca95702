"""all-MiniLM-L6-v2, as exported at opset 11 with LayerNorm spelled out."""

import onnx
import pytest

from onnx_fp16 import OptimizationConfig, optimize, verify
from onnx_fp16.storage.hub import local_path
from onnx_fp16.testing import assert_no_fp32_weights

pytestmark = pytest.mark.hub

ADDRESS = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"


@pytest.mark.parametrize("converter", ["native", "onnxconverter-common"])
def test_it_converts_to_half_the_size(tmp_path, converter):
    report = optimize(ADDRESS, tmp_path / "out.onnx", OptimizationConfig(converter=converter))
    assert (report.verdict, report.samples, report.fp16_flop_share) == ("passed", "synthetic", 1)
    assert report.bytes_after <= 0.51 * report.bytes_before
    assert report.error < 7e-3
    assert_no_fp32_weights(tmp_path / "out.onnx")
    with pytest.raises(AssertionError, match="word_embeddings"):
        assert_no_fp32_weights(ADDRESS)


def test_its_four_bit_form_converts_and_passes_against_that(tmp_path):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(onnx.load(local_path(ADDRESS)), block_size=32, accuracy_level=4)
    quantiser.process()
    report = optimize(quantiser.model.model, tmp_path / "out.onnx")
    assert (report.fp16_flop_share, report.error < 7e-3) == (1, True)
    assert verify(quantiser.model.model, tmp_path / "out.onnx").verdict == "passed"
    assert b"accuracy_level" in (tmp_path / "out.onnx").read_bytes()
