"""onnx's own node tests: whatever onnxruntime runs in fp32 must convert to a model that gives its values.

A seeded quarter runs by default. ONNX_FP16_ALL_CASES=1 runs them all, and `-s` prints the counts.
"""

import os
import random
import warnings
from collections import Counter
from copy import deepcopy

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

from onnx_fp16.graph.types import infer_types
from onnx_fp16.graph.walk import all_nodes
from onnx_fp16.runtime.feeds import arrays, declared_types, retyped
from onnx_fp16.targets import CUDA
from tests.kit import run


@pytest.fixture(scope="module")
def runnable():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = sorted(collect_testcases(None), key=lambda case: case.name)
    if not os.environ.get("ONNX_FP16_ALL_CASES"):
        cases = random.Random(0).sample(cases, len(cases) // 4)
    found = []
    for case in cases:
        values = [as_feed(value) for value in case.data_sets[0][0]]
        feed = dict(zip((value.name for value in case.model.graph.input), values, strict=False))
        try:
            found.append((case, feed, run(case.model, feed)))
        except Exception:  # onnxruntime lacks the operator, the type or the opset.
            continue
    print(f"\n{len(found)} of {len(cases)} cases run in onnxruntime")
    return found


def as_feed(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def is_valid(model):
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def is_random(model):
    return any("Random" in node.op_type or node.op_type in ("Bernoulli", "Dropout") for node in all_nodes(model))


def assert_same_values(outputs, expected):
    """The CPU computes fp16 nodes in fp32, so this shows what the conversion means, and not how it rounds."""
    for ours, theirs in zip(arrays(outputs), arrays(expected), strict=True):
        assert ours.shape == theirs.shape, "another shape"
        if theirs.dtype.kind != "f":
            assert np.sum(ours != theirs) <= theirs.size / 50, "other values"
            continue
        # Beyond fp16's range, a mask's fill or an fp16 output need only be at the same end of it.
        ours, theirs = (np.clip(each.astype(float), -65504, 65504) for each in (ours, theirs))
        finite = np.isfinite(theirs)
        np.testing.assert_array_equal(ours[~finite], theirs[~finite])
        assert np.linalg.norm((ours - theirs)[finite]) <= 1e-2 * np.linalg.norm(theirs[finite]) + 1e-4, "other values"


@pytest.mark.parametrize("keep_io_types", [True, False])
def test_each_converts_to_a_valid_model_that_runs(runnable, convert, keep_io_types):
    problems, counts = [], Counter()
    for case, feed, expected in runnable:
        try:
            model, _ = convert(case.model, verify=False, keep_io_types=keep_io_types)
            rounded = retyped(feed, declared_types(model))
            outputs = run(model, deepcopy(rounded))  # In training mode, BatchNormalization writes to its inputs.
            assert is_valid(model) or not is_valid(case.model), "the checker refuses it"
            assert len(list(arrays(outputs))) == len(list(arrays(expected)))
            if keep_io_types:
                assert [a.dtype for a in arrays(outputs)] == [a.dtype for a in arrays(expected)]
            if not is_random(case.model):
                assert_same_values(outputs, run(case.model, retyped(deepcopy(rounded), declared_types(case.model))))
            counts["converted"] += 1
            counts["with fp16"] += CUDA.half.tensor_type in infer_types(model).values()
        except Exception as error:
            problems.append(f"{case.name}: {error!r:.300}")
    print(dict(counts))
    assert not problems, "\n".join(problems)
    assert counts["with fp16"] > len(runnable) / 3
