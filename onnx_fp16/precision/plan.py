"""A plan: every decision about precision, as data. Steps and values go by name, as in `Flow`."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Keep:
    """Why a step computes in fp32."""

    rule: str
    """A few words that the summary groups by."""
    reason: str
    exact: bool = False
    """Whether its weights are stored in fp32 too."""
    all_digits: bool = False
    """Whether TF32 is too coarse for it. Where the target uses that, a product is then split."""


@dataclass(frozen=True)
class Rescale:
    """A product runs in fp16 on operands times 2**-shift, and is scaled back in fp32."""

    positions: tuple[int, int, int]
    """Where the node reads its computed input, its weight and its bias."""
    input_shift: int
    weight_shift: int
    reason: str

    @property
    def total(self) -> int:
        return self.input_shift + self.weight_shift

    def shift_of_input(self, position: int) -> int:
        """A bias is shifted as the product is."""
        return dict(zip(self.positions, (self.input_shift, self.weight_shift, self.total), strict=True)).get(
            position, 0
        )


@dataclass(frozen=True)
class Findings:
    """What running the model adds to the static rules."""

    kept: Mapping[str, Keep] = field(default_factory=dict)
    rescaled: Mapping[str, Rescale] = field(default_factory=dict)
    longest_sum: int | None = None
    """Products of more terms are added up in parts, as far as they can be. Without it, the target's limit holds."""

    def keeping(self, more: Mapping[str, Keep]) -> Findings:
        return replace(self, kept={**self.kept, **more})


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
    split_products: frozenset[str] = frozenset()
    """The fp32 products that are computed in parts, so that TF32 leaves them all their digits."""
    partial_sums: Mapping[str, int] = field(default_factory=dict)
    """The half-precision products that are added up in parts, each with their number."""

    def decisions(self, about: frozenset[str] | None = None) -> Hashable:
        """Equal for two plans of one graph if they convert it alike, or at least these steps and tensors of it."""
        named = (self.kept, self.rescaled, self.split, self.split_products)
        valued = (self.half_tensors, self.saturated, self.partial_sums)
        return (
            *(frozenset(names) if about is None else about.intersection(names) for names in named),
            *(frozenset(item for item in each.items() if about is None or item[0] in about) for each in valued),
        )
