"""The 16-bit types that a model can be converted to."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import ml_dtypes
import numpy as np
from onnx import TensorProto


@dataclass(frozen=True)
class HalfType:
    """A floating-point type. Limits, and the words that reasons use for them, are derived from its fields."""

    name: str
    """As ONNX and numpy spell it."""
    label: str
    """As messages spell it."""
    element: int
    """Its number among ONNX's element types."""
    dtype: np.dtype
    largest: float
    smallest_normal: float
    """Below this, values have fewer and fewer digits."""
    epsilon: float
    """The distance from 1 to the next value."""

    @cached_property
    def tensor_type(self) -> str:
        """As operator schemas and `Flow.types` spell it."""
        return f"tensor({self.name})"

    @property
    def is_native(self) -> bool:
        """Whether numpy itself has the type, so that onnxruntime takes and returns such arrays."""
        return self.dtype.kind == "f"

    @property
    def has_wide_range(self) -> bool:
        """Whether it reaches about as far as fp32, so that the danger is lost digits and not overflow."""
        return self.largest > 1e38

    @property
    def largest_count(self) -> int:
        """The number to which adding 1 makes no difference."""
        return round(2 / self.epsilon)

    @property
    def largest_zero(self) -> float:
        """The largest value that rounds to zero: half of the smallest subnormal."""
        return self.smallest_normal * self.epsilon / 2

    def round(self, number: float) -> float:
        """The nearest value of this type, which may be infinite."""
        with np.errstate(over="ignore"):
            return float(self.dtype.type(number))

    def rounding_ratio(self, factor: float) -> float:
        """What a product is multiplied by when one of its factors is rounded to this type."""
        return self.round(factor) / factor if factor else 1.0

    @property
    def overflow_text(self) -> str:
        return f"{self.label} ends at {self.largest:g}"

    @property
    def underflow_text(self) -> str:
        return f"{self.label} loses digits below {self.smallest_normal:.1e}"

    @property
    def stall_text(self) -> str:
        return f"in {self.label} {self.largest_count} + 1 is {self.largest_count}"

    @property
    def rounding_text(self) -> str:
        """The largest relative error of one rounding."""
        return np.format_float_scientific(self.epsilon / 2, precision=0, trim="-", exp_digits=1)


FLOAT16 = HalfType(
    name="float16",
    label="fp16",
    element=TensorProto.FLOAT16,
    dtype=np.dtype(np.float16),
    largest=65504.0,
    smallest_normal=2.0**-14,
    epsilon=2.0**-10,
)

BFLOAT16 = HalfType(
    name="bfloat16",
    label="bf16",
    element=TensorProto.BFLOAT16,
    dtype=np.dtype(ml_dtypes.bfloat16),
    largest=(2 - 2.0**-7) * 2.0**127,
    smallest_normal=2.0**-126,
    epsilon=2.0**-7,
)

HALF_TYPES = {half.name: half for half in (FLOAT16, BFLOAT16)}
