"""What holds for every fusion."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

from onnx_fp16 import ConversionWarning
from onnx_fp16.graph import walk
from onnx_fp16.targets import CUDA
from onnx_fp16.testing import simulated_session
from tests.graph.fusion.graphs import LAYER_NORM, MASKED, block, fused, graph, padded_feed, renamed
from tests.kit import matrix, nodes, normal, parse, runs_in, save

ALL = {"Attention": 1, "SkipLayerNormalization": 1, "BiasGelu": 1}


def test_levels_0_and_1_add_no_operator_of_onnxruntimes():
    assert not fused(graph(LAYER_NORM), level=0).counts
    assert [entry.domain for entry in fused(block(), level=1).model.opset_import] == [""]


def test_result_is_the_same_every_time():
    first, second = (fused(block(), padded_feed()) for _ in range(2))
    assert first.counts == ALL
    assert first.model.SerializeToString() == second.model.SerializeToString()


@pytest.mark.parametrize("kind", ["SkipLayerNormalization", "BiasGelu"])
def test_skipped_kind_is_left_out(kind):
    assert fused(block(), padded_feed(), skip=[kind]).counts.keys() == ALL.keys() - {kind}


@pytest.mark.parametrize("node", block().graph.node, ids=walk.key)
def test_protected_node_stays_as_it_is(node):
    result = fused(block(), padded_feed(), protected=[walk.key(node)])
    assert node in nodes(result.model)


def test_branches_are_fused_with_weights_from_the_outer_scope():
    layer = block()
    body = onnx.helper.make_graph(layer.graph.node, "layer", [], layer.graph.output)
    model = graph(
        "out = If<then_branch = t () => (float[B,S,48] n) { n = Neg(x) }>(on)",
        MASKED + ", bool on",
        "float[B,S,48] out",
    )
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("else_branch", body))
    model.graph.initializer.extend(layer.graph.initializer)
    assert fused(model, *(padded_feed() | {"on": np.array(on)} for on in (True, False))).counts == ALL


def test_weight_that_callers_may_feed_is_not_packed():
    model = block()
    model.graph.input.append(onnx.helper.make_tensor_value_info("wq", onnx.TensorProto.FLOAT, [48, 48]))
    assert "Attention" not in fused(model, padded_feed() | {"wq": matrix(seed=7)}).counts


def test_doubles_are_left_alone():
    doubles = {"two": np.float64(2), "eps": np.float64(1e-5), "g": np.ones(48), "b": np.ones(48)}
    assert not fused(graph(LAYER_NORM, "double[B,S,48] x", "double[B,S,48] y", **doubles)).counts


@pytest.mark.parametrize("fusion", CUDA.fusions, ids=lambda fusion: fusion.kind)
def test_cuda_has_an_fp16_kernel_for_each_fusion(fusion):
    if fusion.kind == "PackedProjections":  # It adds only standard operators.
        assert CUDA.half_kernel("Split", 13)
    elif fusion.revision is None:
        assert CUDA.half_kernel(f"com.microsoft.{fusion.kind}", 1)
    else:
        opsets = [opset for opset in range(1, onnx.defs.onnx_opset_version() + 1) if fusion.fits(opset)]
        assert opsets and all(CUDA.half_kernel(fusion.kind, opset) for opset in opsets)


def test_level_1_does_not_import_onnxruntime(tmp_path):
    script = f"""
import sys
from onnx_fp16.graph import canonical, fusion, passes
from onnx_fp16.targets import CUDA
from onnx_fp16.storage import reader, scratch
with scratch.scratch_space() as space:
    model = canonical.canonicalise(reader.load({str(save(graph(LAYER_NORM), tmp_path / "model.onnx"))!r}, space)).model
    assert fusion.fuse(passes.Context(model, frozenset(), space), [f for f in CUDA.fusions if f.level == 1]).counts
assert not {{"onnxruntime", "onnxscript", "torch"}} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_fused_layer_runs_in_fp16_and_an_all_padding_row_stays_finite(convert):
    sample = {name: values[:3] for name, values in padded_feed().items()}
    model, report = convert(block(), [sample], optimization_level=2)
    assert report.verdict == "passed"
    assert {op: runs_in(model, op) for op in ALL} == {op: ["float16"] for op in ALL}
    with simulated_session(model) as session:
        assert np.isfinite(session.run(None, padded_feed())[0]).all()


def test_scores_that_overflow_do_not_end_up_in_an_fp16_attention(convert):
    loud = {"wq": 300 * matrix(seed=5), "wk": 300 * matrix(seed=6)}
    model, report = convert(block(**loud), [padded_feed()], optimization_level=2)
    assert report.verdict == "passed"
    assert "float16" not in runs_in(model, "Attention") + runs_in(model, "MultiHeadAttention")


def test_residual_stream_near_the_end_of_the_statistics_range_is_normalised_in_fp32(convert):
    body = "h = MatMul(x, wo)  sum = Add(h, x) " + renamed(LAYER_NORM, x="sum")
    sample = {"x": normal(2, 5, 48, scale=120)}
    model, report = convert(graph(body), [sample], optimization_level=2)
    assert report.verdict == "passed"
    assert (runs_in(model, "MatMul"), runs_in(model, "SkipLayerNormalization")) == (["float16"], ["float"])


def test_a_fusion_that_narrows_the_range_warns_unless_it_is_verified(convert):
    text = "(float[B,S,48] x, float[B,S,48] z) => (float[B,S,48] y) { t = Add(z, x) y = LayerNormalization(t, g, b) }"
    source = parse(text, g=normal(48), b=normal(48))
    with pytest.warns(ConversionWarning, match="SkipLayerNormalization was fused without verification"):
        convert(source, optimization_level=2, verify=False)
    _, report = convert(source, {"x": normal(2, 3, 48), "z": normal(2, 3, 48)}, optimization_level=2)
    assert (report.fusions, report.warnings) == ({"SkipLayerNormalization": 1}, [])
