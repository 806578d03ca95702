"""JSEP gets some forms of DequantizeLinear wrong in any precision, so a file for WebGPU has none of them."""

import itertools

import numpy as np
import pytest
from onnx import numpy_helper

from onnx_fp16 import OptimizationConfig, VerificationError, verify
from tests.kit import normal, parse
from tests.runtimes import commands

FEED = {"x": normal(8, 16)}
SCALES = {"": (), "<axis=1>": (16,), "<axis=1, block_size=8>": (8, 2)}
FORMS = list(itertools.product([np.int8, np.uint8], SCALES, [False, True]))
pytestmark = pytest.mark.filterwarnings("ignore:Under half")


def dequantising(forms):
    """A model with one output for each form."""
    rng, nodes, stored = np.random.default_rng(0), [], {}
    for at, (dtype, attributes, has_zero_point) in enumerate(forms):
        stored[f"q{at}"] = rng.integers(0, 256, (8, 16)).astype(dtype)
        stored[f"s{at}"] = np.asarray(0.01 + 0.01 * rng.random(SCALES[attributes]), np.float32)
        inputs = f"q{at}, s{at}"
        if has_zero_point:
            stored[f"z{at}"] = np.asarray(rng.integers(50, 100, SCALES[attributes])).astype(dtype)
            inputs += f", z{at}"
        nodes.append(f"w{at} = DequantizeLinear{attributes}({inputs}) y{at} = Mul(x, w{at})")
    outputs = ", ".join(f"float[8,16] y{at}" for at in range(len(forms)))
    model = parse(f"(float[8,16] x) => ({outputs}) {{ {' '.join(nodes)} }}", 21, 10)
    model.graph.initializer.extend(numpy_helper.from_array(values, name) for name, values in stored.items())
    return model


@pytest.mark.parametrize("form", [(np.int8, "", False), (np.uint8, "<axis=1>", True)])
def test_a_file_with_such_a_node_fails_and_its_conversion_passes(convert, form):
    source, config = dequantising([form]), OptimizationConfig(target="webgpu", provider="simulated")
    with pytest.raises(VerificationError, match="wrong in a browser"):
        verify(source, convert(source, [FEED])[0], config, samples=[FEED])
    assert convert(source, [FEED], target="webgpu")[1].verdict == "passed"


@pytest.mark.skipif(not commands.is_installed(), reason="needs tests/runtimes/setup")
@pytest.mark.parametrize("runtime", ["dawn", "dawn-jsep"])
def test_every_form_is_right_on_both_providers(convert, runtime):
    _, report = convert(dequantising(FORMS), [FEED], target="webgpu", runner=commands.runner(runtime), probes=False)
    assert (report.verdict, report.method) == ("passed", "runner")
    assert not any("disagrees" in note for note in report.notes)
