"""What a probe is."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from onnx_fp16.runtime.feeds import Feed, Outputs


@dataclass(frozen=True)
class Change:
    """How a probe differs from the samples."""

    input: str
    name: str
    """It follows "the probe", as in "the probe with 'audio' at 4× its level"."""
    span: str
    """What has been shown of the input if the model gets it right, such as "up to 768×1024"."""
    level: float | None = None
    """The factor, if the level is what was changed."""
    is_margin: bool = False
    """Whether it is itself a margin round the samples, so that its values need little more headroom."""
    rows: tuple[bool, ...] | None = None
    """For a padded batch, which rows have any tokens."""


@dataclass(frozen=True)
class Proposal:
    """A probe that the fp32 model has yet to accept."""

    choices: Iterable[tuple[Change, Feed]]
    """The first that the fp32 model takes is used."""
    seconds: float
    """Nominal ones."""
    is_essential: bool = False
    """Whether it is made whatever it costs. It then takes nothing from the budget."""


@dataclass(frozen=True)
class Probe:
    change: Change
    feed: Feed
    outputs: Outputs
    seconds: float
