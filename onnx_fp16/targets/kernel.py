"""What a target uses to spell out how one of its kernels rounds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from onnx import NodeProto, TensorProto

from onnx_fp16.graph.edit import Builder
from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.targets.half import HalfType

Store = Callable[[str], str]
"""Called with each value that a kernel holds in the half type. Returns the value to go on with."""


@dataclass(frozen=True)
class Kernel:
    """One half-precision node, on its way into the simulation."""

    build: Builder
    node: NodeProto
    """Not yet in the graph. Its inputs are fp32 values that the half type can hold."""
    flow: Flow
    step: Step
    """The node as it is in the converted model, under the names that `flow` knows."""
    half: HalfType

    def plain(self) -> str:
        """Add the node as it stands."""
        self.build.add(self.node)
        return self.node.output[0]

    def round(self, value: str) -> str:
        return rounded(self.build, value, self.half)

    def compute(self, op: str, *inputs: str | float) -> str:
        """Add one operation in the half type. Numbers are rounded to that type too."""
        names = (each if isinstance(each, str) else self.build.constant(self.half.round(each)) for each in inputs)
        return self.round(self.build(op, *names))


def rounded(build: Builder, value: str, half: HalfType, output: str | None = None) -> str:
    """Add nodes that round an fp32 value to the half type, and widen it again."""
    narrow = build("Cast", value, to=half.element)
    return build("Cast", narrow, to=TensorProto.FLOAT, output=output)
