"""The fp32 model with constants of another size in its masks. A value that this changes has no right answer.

In a row that is all padding, every score gets the mask. -3.4e38 then swallows the scores and -1e4 does not, so what
such a row gives is an accident of the constant. Any other masked position is an output like all others.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np
from onnx import ModelProto

from onnx_fp16.graph import edit
from onnx_fp16.graph.flow import Flow
from onnx_fp16.precision import masks
from onnx_fp16.precision.extremes import find_extremes
from onnx_fp16.precision.facts import Facts
from onnx_fp16.runtime.backends import Backend
from onnx_fp16.runtime.feeds import Feed, Outputs
from onnx_fp16.runtime.reference import ReferenceRunner
from onnx_fp16.storage import tensors

_SWALLOWING = 1e12  # In fp32, this leaves nothing of a score that it is added to.


class OtherMasks:
    """It is loaded when it is first run, and again after it has been closed."""

    def __init__(self, reference: Flow, backend: Backend) -> None:
        self._reference, self._backend = reference, backend
        self._runner: ReferenceRunner | None = None

    def run(self, feed: Feed) -> Outputs | None:
        """None if the graph has no such constant."""
        if self._model is None:
            return None
        if self._runner is None:
            self._runner = self._backend.open_reference(self._model)
        return self._runner.run(feed)

    def close(self) -> None:
        if self._runner is not None:
            self._runner.close()
        self._runner = None

    @cached_property
    def _model(self) -> ModelProto | None:
        """A mask beyond the half type's range becomes its stand-in, and one that fits becomes huge."""
        facts = Facts(Flow(edit.copy(self._reference.model)), self._backend.target)
        sizes = dict.fromkeys(masks.masks_that_fit(facts), _SWALLOWING)
        for extreme in find_extremes(facts):
            sizes |= dict.fromkeys(extreme.sources, extreme.stand_in) if extreme.stand_in else {}
        for name, size in sizes.items():
            values = tensors.to_array(facts.constants[name])
            other = np.where(np.abs(values) >= masks.FAR, np.copysign(np.float32(size), values), values)
            tensors.assign(facts.constants[name], other)
        return facts.flow.model if sizes else None
