"""Repeats the sums of a matrix product term by term, with the running sum rounded to the half type.

A step takes about fifty times as long as a multiply-add of a plain product. So a small product is stepped whole, and
of a large one only some rows: half of them evenly spread, and half the largest. Those rows keep the very values that
the steps give. Each other element gets an error of the size that was measured in its column:

- the part that follows the result, as when a sum stalls, as the same share of its own result;
- the rest as noise, in proportion to the root of the sum of its squared terms;
- and never less noise than a sum gathers that grows evenly to that element's result.

The noise is a function of the element, so equal inputs get equal errors, as they do in a real kernel.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper

from onnx_fp16.graph.edit import Builder
from onnx_fp16.targets import HalfType
from onnx_fp16.targets.kernel import rounded

_STEPS_PER_PRODUCT = 2**21  # Over all its elements. That takes a few milliseconds.
_FEWEST_ROWS = 8
_MOST_ROUNDINGS = 2**15  # A sum that is rounded so often is far off already. Its later terms count as lost.
_RMS_ROUNDING = 0.21  # The typical relative error of one rounding, in units of the gap above 1.
_SCRAMBLER = 4096.618
_TINY = 1e-30


@dataclass(frozen=True)
class Product:
    """An operator's sums, laid out as a batch of matrix products."""

    exact: str
    """The result, computed in fp32. It may have any shape with the same order of elements as `spread`."""
    spread: str
    """For each element, the root of the sum of its squared terms, or any fixed multiple of that."""
    terms: str
    """How many each element has, as an int64 vector of one element."""
    factors: Callable[[str], tuple[str, str]]
    """For the indices of some rows, adds the two matrices whose product is those rows."""
    row_axis: int = -2
    """Of `spread`. The rows of a convolution are its positions, which come last."""
    start: str | None = None
    """What the running sum holds before the first term."""
    divisor: str | None = None
    """What the sum is divided by in the end."""


def stepped(build: Builder, product: Product, terms_per_rounding: int, half: HalfType) -> str:
    """The product's result with the errors of its sums, in the shape of `product.exact`."""
    is_empty = build("Equal", build("Mul", build("Size", product.spread), product.terms), ints(build, 0))
    outside = build.take()

    def branch(result: str) -> object:
        returned = helper.make_tensor_value_info(result, TensorProto.FLOAT, None)
        return helper.make_graph(build.take(), "sums", [], [returned])

    plain = branch(build("Identity", product.exact))
    in_steps = branch(_Stepping(build, product, terms_per_rounding, half).result())
    for node in outside:
        build.add(node)
    return build("If", is_empty, then_branch=plain, else_branch=in_steps)


def ints(build: Builder, *numbers: int) -> str:
    return build.constant(numbers, np.int64)


def axis_size(build: Builder, value: str, axis: int) -> str:
    """As a vector of one element."""
    return build("Gather", build("Shape", value), ints(build, axis))


def count_up(build: Builder, count: str) -> str:
    """0, 1, 2 and so on, for a `count` of one element."""
    zero, one = build.constant(0, np.int64), build.constant(1, np.int64)
    return build("Range", zero, build.with_axes("ReduceProd", count, [0], keepdims=0), one)


class _Stepping:
    def __init__(self, build: Builder, product: Product, depth: int, half: HalfType) -> None:
        self.build, self.product, self.depth, self.half = build, product, depth, half
        self.axis = product.row_axis
        self.roundings = build("Div", build("Add", product.terms, ints(build, depth - 1)), ints(build, depth))

    def result(self) -> str:
        build, product = self.build, self.product
        exact, rows = build("Reshape", product.exact, build("Shape", product.spread)), self.chosen_rows()
        errors = self.errors_of(*product.factors(rows))
        own_exact, own_spread = (build("Gather", name, rows, axis=self.axis) for name in (exact, product.spread))

        share = self.ratio(build("Mul", errors, own_exact), build("Mul", own_exact, own_exact))
        rest = build("Sub", errors, build("Mul", share, own_exact))
        noise_share = build("Sqrt", self.ratio(build("Mul", rest, rest), build("Mul", own_spread, own_spread)))
        noise = self.noise(exact, build("Mul", product.spread, noise_share))
        modelled = build("Add", build("Mul", exact, build("Add", share, build.constant(1))), noise)

        places = build("Reshape", rows, ints(build, -1, 1)) if self.axis == -2 else rows
        places = build("Expand", places, build("Shape", own_exact))
        merged = build("ScatterElements", modelled, places, build("Add", own_exact, errors), axis=self.axis)
        return build("Reshape", merged, build("Shape", product.exact))

    def chosen_rows(self) -> str:
        build, spread = self.build, self.product.spread
        count = axis_size(build, spread, self.axis)
        steps_per_row = build("Mul", build("Div", build("Size", spread), count), self.roundings)
        affordable = build("Div", ints(build, _STEPS_PER_PRODUCT), steps_per_row)
        wanted = build("Min", build("Max", affordable, ints(build, _FEWEST_ROWS)), count)

        by_batch = build.with_axes("ReduceMax", spread, [-1 if self.axis == -2 else -2], keepdims=0)
        sizes = build.with_axes("ReduceMax", build("Flatten", by_batch, axis=-1), [0], keepdims=0)
        # An odd stride does not keep to one column of an image whose width is a power of two.
        stride = build("Add", build("Mul", build("Div", count, wanted), ints(build, 2)), ints(build, 1))
        is_on_stride = build(
            "Equal", build("Mod", count_up(build, count), stride), build("Div", stride, ints(build, 2))
        )
        rows = build.names.fresh("rows")
        ranked = build("Where", is_on_stride, build.constant(np.inf), sizes)
        build.add(helper.make_node("TopK", [ranked, wanted], [build.names.fresh("sizes"), rows]))
        return rows

    def errors_of(self, left: str, right: str) -> str:
        """What stepping the product of these two changes."""
        build, product = self.build, self.product
        exact = build("MatMul", left, right)
        start = build("Expand", product.start or build.constant(0), build("Shape", exact))
        errors = build("Sub", build("Sub", self.running_sum(left, right, start), start), exact)
        return build("Div", errors, product.divisor) if product.divisor else errors

    def running_sum(self, left: str, right: str, start: str) -> str:
        build = self.build
        trips = build("Min", self.roundings, ints(build, _MOST_ROUNDINGS))
        trips = build.with_axes("ReduceProd", trips, [0], keepdims=0)
        outside = build.take()
        step, goes_on, total = (build.names.fresh(name) for name in ("step", "goes_on", "total"))
        first = build("Mul", step, ints(build, self.depth))
        end = build("Add", first, ints(build, self.depth))
        parts = [build("Slice", name, first, end, ints(build, axis)) for name, axis in ((left, -1), (right, -2))]
        following = rounded(
            build, build("Add", total, build("Mul" if self.depth == 1 else "MatMul", *parts)), self.half
        )
        declare = helper.make_tensor_value_info
        inputs = [declare(step, TensorProto.INT64, []), declare(goes_on, TensorProto.BOOL, [])]
        outputs = [
            declare(build("Identity", goes_on), TensorProto.BOOL, []),
            declare(following, TensorProto.FLOAT, None),
        ]
        body = helper.make_graph(build.take(), "step", [*inputs, declare(total, TensorProto.FLOAT, None)], outputs)
        for node in outside:
            build.add(node)
        return build("Loop", trips, "", start, body=body)

    def ratio(self, above: str, below: str) -> str:
        """Of their sums over the rows."""
        above, below = (self.build.with_axes("ReduceSum", name, [self.axis]) for name in (above, below))
        return self.build("Div", above, self.build("Add", below, self.build.constant(_TINY)))

    def noise(self, exact: str, measured: str) -> str:
        build = self.build
        # The squares of a sum that grows evenly are on average a third of the last.
        third = build("Div", build("Cast", self.roundings, to=TensorProto.FLOAT), build.constant(3))
        own_share = build("Mul", build("Sqrt", third), build.constant(_RMS_ROUNDING * self.half.epsilon))
        size = build("Max", measured, build("Mul", build("Abs", exact), own_share))
        unit = build("Add", build("Div", self.product.spread, build.constant(_SCRAMBLER)), build.constant(_TINY))
        scrambled = build("Div", exact, unit)
        uniform = build("Sub", build("Sub", scrambled, build("Floor", scrambled)), build.constant(0.5))
        return build("Mul", build("Mul", uniform, build.constant(math.sqrt(12))), size)
