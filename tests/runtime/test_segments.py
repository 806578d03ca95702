"""A model that is run in segments gives the same figures, and never has all its weights loaded."""

import numpy as np
import pytest
from onnx import numpy_helper

from onnx_fp16 import InputError
from onnx_fp16.graph.shapes import declared_shape
from onnx_fp16.runtime import segments
from onnx_fp16.runtime.executor import Executor
from onnx_fp16.storage.reader import load
from onnx_fp16.storage.scratch import scratch_space
from tests.kit import matrix, normal, parse

LAYERS, WIDTH = 12, 64
WEIGHTS = {f"w{at}": matrix(WIDTH, WIDTH, seed=at) for at in range(LAYERS)}


def layers(prefix):
    """Each layer also reads the first value, which must therefore cross every cut."""
    names = ["x", *(f"{prefix}{at}" for at in range(LAYERS))]
    steps = (
        f"{n}p = MatMul({names[at]}, w{at})  {n}t = Tanh({n}p)  {n} = Add({n}t, x)" for at, n in enumerate(names[1:])
    )
    return " ".join(steps), names[-1]


def chain():
    body, last = layers("h")
    return parse(f"(float[N,64] x) => (float[N,64] {last}) {{ {body} }}", **WEIGHTS), [{"x": normal(4, WIDTH)}]


def merged():
    (first, a), (second, b) = layers("a"), layers("b")
    text = f"""(float[N,64] x, bool[1] flag) => (float[N,64] y) {{
        y = If<then_branch = one () => (float[N,64] {a}) {{ {first} }},
               else_branch = two () => (float[N,64] minus) {{ {second} minus = Neg({b}) }}>(flag)
    }}"""
    return parse(text, **WEIGHTS), [{"x": normal(4, WIDTH), "flag": np.array([flag])} for flag in (True, False)]


def merged_with_a_default():
    model, feeds = merged()
    model.graph.initializer.append(numpy_helper.from_array(np.array([False]), "flag"))
    return model, [feeds[0], {"x": feeds[1]["x"]}]


def resized():
    """The sizes are computed in the first segment, and read in the last."""
    body, last = layers("h")
    text = f"""(float[N,64] x) => (float[N,64] y) <float[2,2] grid = {{1, 2, 3, 4}}> {{
        sizes = Shape(x) {body} positions = Resize(grid, , , sizes) y = Add({last}, positions)
    }}"""
    return parse(text, **WEIGHTS), [{"x": normal(rows, WIDTH)} for rows in (4, 6)]


@pytest.mark.parametrize("case", [chain, merged, merged_with_a_default, resized])
def test_segments_bound_what_is_loaded_and_change_no_figure(case, convert, monkeypatch):
    model, feeds = case()
    whole, report = convert(model, feeds, probes=False)

    budget, loaded, really_open = 2 * 4 * WIDTH**2, [], Executor.open

    def open_session(executor, portable, **options):
        loaded.append(portable.bulk.weights)
        return really_open(executor, portable, **options)

    monkeypatch.setattr(Executor, "open", open_session)
    monkeypatch.setenv("ONNX_FP16_SEGMENT_BYTES", str(budget))
    in_parts, report_in_parts = convert(model, feeds, probes=False)

    assert max(loaded) < 5 * WIDTH**2
    assert (in_parts, report_in_parts.outputs) == (whole, report.outputs)
    assert any("in segments" in note for note in report_in_parts.notes)
    assert not any("in segments" in note for note in report.notes)


@pytest.mark.parametrize("size", ["0", "-1", "1 GB", ""])
def test_a_segment_size_that_is_no_number_of_bytes_is_named(convert, monkeypatch, size):
    monkeypatch.setenv("ONNX_FP16_SEGMENT_BYTES", size)
    with pytest.raises(InputError, match="ONNX_FP16_SEGMENT_BYTES must be a number"):
        convert(*chain())


def test_a_container_with_little_memory_gets_smaller_segments(monkeypatch):
    monkeypatch.setattr(segments, "_SMALLEST_SEGMENT_BYTES", 1)
    with scratch_space() as scratch:
        model = load(chain()[0], scratch).model
        assert segments.cut(model) is None
        monkeypatch.setattr(segments, "available_bytes", lambda: 4 * 3 * 4 * WIDTH**2)
        assert len(segments.cut(model).stages) == LAYERS / 3


def test_a_segment_declares_the_ranks_of_what_it_is_fed_and_the_lengths_of_sizes():
    """onnxruntime's optimiser crashes on some graphs whose inputs have no rank."""
    with scratch_space() as scratch:
        model = load(resized()[0], scratch).model
        *_, last = segments.cut_at(model, model.graph.node[37].output).stages
    feed = {"sizes": np.array([4, WIDTH]), f"h{LAYERS - 1}": normal(4, WIDTH)}
    declared = {value.name: declared_shape(value) for value in last.model_for(last.outline(feed)).graph.input}
    assert declared == {"sizes": (2,), f"h{LAYERS - 1}": (None, None)}
