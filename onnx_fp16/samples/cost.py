"""What one run of a model costs, estimated without running it, so that results do not depend on the machine."""

from __future__ import annotations

import numpy as np

from onnx_fp16.graph.flow import Flow
from onnx_fp16.precision.work import estimate_work
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.targets import HalfType

# In seconds of the simulation, on two ordinary cores.
_EACH_RUN = 3e-4
_EACH_NODE = 2e-6
_EACH_WEIGHT = 1e-9
_EACH_MULTIPLY_ADD = 3e-11
_EACH_INPUT_ELEMENT = 2e-8


def nominal_seconds(flow: Flow, half: HalfType, feed: Feed) -> float:
    shapes = {name: value.shape for name, value in feed.items() if isinstance(value, np.ndarray)}
    return (
        _EACH_RUN
        + _EACH_NODE * len(flow.steps)
        + _EACH_WEIGHT * sum(stored.size for stored in flow.stored.values())
        + _EACH_MULTIPLY_ADD * sum(estimate_work(flow, half, shapes).values())
        + _EACH_INPUT_ELEMENT * sum(feed[name].size for name in shapes)
    )
