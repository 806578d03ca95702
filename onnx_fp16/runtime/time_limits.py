"""How long a model may take before it counts as stuck.

The limits are far above what a slow machine needs, since they only have to end a loop that never would.
"""

from __future__ import annotations

from typing import NamedTuple

from onnx import ModelProto

from onnx_fp16.graph import walk
from onnx_fp16.runtime.feeds import Feed, arrays
from onnx_fp16.storage import tensors
from onnx_fp16.storage.contents import all_tensors

SHORTEST = 60.0
"""Seconds for one run of a tiny graph."""

_MOST_USES = 1e5  # Of one weight in one run. A large image or a long text stays below this.


class Bulk(NamedTuple):
    """How big a model is."""

    weights: int = 0
    nodes: int = 0

    @classmethod
    def of(cls, model: ModelProto) -> Bulk:
        weights = sum(tensors.element_count(tensor) for tensor, _ in all_tensors(model))
        return cls(weights, sum(1 for _ in walk.nodes(model.graph)))

    def seconds_to_load(self) -> float:
        return 10 * SHORTEST + self.weights / 1e6 + self.nodes / 10

    def seconds_to_run(self, feed: Feed) -> float:
        """Each element of the feed may meet every weight, and may pass through every node."""
        elements = sum(array.size for value in feed.values() for array in arrays(value))
        products = self.weights * min(elements, _MOST_USES) / 1e9
        return SHORTEST + self.weights / 1e6 + products + self.nodes * (elements / 1e6 + 0.01)
