"""A plan: every decision about precision, as data. Steps and values go by name, as in `Flow`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Keep:
    """Why a step computes in fp32."""

    rule: str
    """A few words that the summary groups by."""
    reason: str
    exact: bool = False
    """Whether its weights are stored in fp32 too."""


@dataclass(frozen=True)
class Rescale:
    """A product runs in fp16 on operands times 2**-shift, and is scaled back in fp32."""

    shifts: tuple[int, int]
    """For the first two inputs."""
    weight: int
    """Which of the two is the weight."""
    reason: str

    def shift_of_input(self, position: int) -> int:
        """A bias, which is the third input, is shifted as the product is."""
        return self.shifts[position] if position < 2 else sum(self.shifts)


@dataclass(frozen=True)
class Findings:
    """What running the model adds to the static rules."""

    kept: Mapping[str, Keep] = field(default_factory=dict)
    rescaled: Mapping[str, Rescale] = field(default_factory=dict)

    def keeping(self, more: Mapping[str, Keep]) -> Findings:
        return Findings({**self.kept, **more}, self.rescaled)


@dataclass(frozen=True)
class Plan:
    kept: Mapping[str, Keep]
    """Every other step runs in fp16 as far as its ports are flexible."""
    rescaled: Mapping[str, Rescale]
    half_tensors: Mapping[str, int]
    """The tensors that are stored in fp16, each times 2**-shift."""
    saturated: Mapping[str, float]
    """Mask constants, with the magnitude that stands in for theirs."""
    half_io: frozenset[str]
    half_copies: bool
    """Whether a copy that is made of a weight may be stored in fp16."""
    split: frozenset[str] = frozenset()
    """The tensors that need all their digits, but may not be stored in fp32. Each is stored as a sum of parts."""
