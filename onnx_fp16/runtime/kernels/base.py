"""What the simulated kernels share."""

from __future__ import annotations

from dataclasses import dataclass

from onnx import NodeProto, TensorProto

from onnx_fp16.graph.edit import Builder
from onnx_fp16.precision.flow import Flow, Step


@dataclass(frozen=True)
class Kernel:
    build: Builder
    node: NodeProto
    """Not yet in the graph. Its inputs are fp32 values that fp16 can hold."""
    flow: Flow
    step: Step
    """The node as it is in the fp16 model, under the names that `flow` knows."""

    def plain(self) -> str:
        """Add the node as it stands."""
        self.build.add(self.node)
        return self.node.output[0]

    def round(self, value: str) -> str:
        return rounded(self.build, value)


def rounded(build: Builder, value: str, output: str | None = None) -> str:
    return build("Cast", build("Cast", value, to=TensorProto.FLOAT16), to=TensorProto.FLOAT, output=output)
