"""Finds the quantised parts of a graph. A runtime fuses each into one kernel, but only if no Cast lies within it."""

from __future__ import annotations

from functools import cached_property

from onnx_fp16.graph.flow import Flow, Step
from onnx_fp16.graph.operators import DEQUANTISERS, INTEGER_MATRIX, MATRIX, MOVES, QUANTISERS, SIZES, ops
from onnx_fp16.graph.types import is_integer

_WITH_QUANTISED_WEIGHTS = ops("ms.MatMulNBits ms.MatMulBnb4")
_RESHAPING = ops("Transpose Reshape Identity Squeeze Unsqueeze")
_FUSED_AFTER_A_PRODUCT = ops("Add Relu Clip")


class Quantised:
    def __init__(self, flow: Flow) -> None:
        self._flow = flow

    @cached_property
    def weights(self) -> dict[Step, list[Step]]:
        """For each DequantizeLinear of a stored tensor, the steps that take its result up to a product."""
        found = {}
        for step in self._flow.steps:
            if step.op in DEQUANTISERS and step.inputs[0] in self._flow.stored:
                moves = self._flow.downstream([step.key], lambda later, _: later.op in _RESHAPING)
                products = [reader for reader in self._readers([step, *moves]) if reader.op in MATRIX]
                found[step] = [*moves, *products] if products else []
        return found

    @cached_property
    def on_a_grid(self) -> list[Step]:
        """The steps that quantise or dequantise a computed value, and those that a runtime fuses with them."""
        flow = self._flow
        widening = [step for step in flow.steps if step.op in DEQUANTISERS and step not in self.weights]
        inside = self._readers(widening)
        products = [step.key for step in inside if step.op in MATRIX]
        after = flow.downstream(products, lambda step, _: step.op in _FUSED_AFTER_A_PRODUCT and _is_unary(flow, step))
        return [*widening, *inside, *after, *(step for step in flow.steps if step.op in QUANTISERS | INTEGER_MATRIX)]

    @cached_property
    def after_integer_sums(self) -> list[Step]:
        """A sum of int8 products becomes a float, is multiplied by two tiny scales, and gets its bias."""
        flow = self._flow
        sums = [step.key for step in flow.steps if step.op in ("MatMulInteger", "ConvInteger")]
        casts = flow.downstream(
            sums, lambda step, read: step.op in ("Cast", "Add") and is_integer(flow.types.get(read))
        )
        scalings = [step for step in self._readers(casts) if step.op == "Mul"]
        scales = [flow.producer[name] for step in scalings for name in step.inputs if name in flow.producer]
        biases = [step for step in self._readers(scalings) if step.op == "Add" and _is_unary(flow, step)]
        return [*scalings, *scales, *biases]

    @cached_property
    def products(self) -> frozenset[Step]:
        """The matrix steps with a quantised factor."""
        own = (step for step in self._flow.steps if step.op in _WITH_QUANTISED_WEIGHTS)
        spelled_out = (*self.on_a_grid, *(step for steps in self.weights.values() for step in steps))
        return frozenset(step for step in (*own, *spelled_out) if step.op in MATRIX | INTEGER_MATRIX)

    @cached_property
    def before_a_grid(self) -> list[Step]:
        """The steps whose rounding can move a value to its grid's next point, which is far more than fp16 rounds by."""
        rounded = (step.inputs[0] for step in self._flow.steps if step.op in QUANTISERS | INTEGER_MATRIX)
        return self._flow.upstream(rounded, lambda _: True, lambda step: step.data if step.op in MOVES else step.inputs)

    def _readers(self, steps: list[Step]) -> list[Step]:
        return [reader for step in steps for reader in self._flow.readers.get(step.key, ()) if reader.op not in SIZES]


def _is_unary(flow: Flow, step: Step) -> bool:
    return len(flow.computed(step)) == 1
