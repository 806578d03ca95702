"""A feed with what the fp32 model gives for it, and all that is needed to judge a candidate on it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from onnx_fp16.interface.padding import Counted
from onnx_fp16.interface.rows import Rows
from onnx_fp16.samples.on_disk import OnDisk
from onnx_fp16.samples.probes import Change
from onnx_fp16.samples.scenario import ONCE, Scenario
from onnx_fp16.verification.compare.profile import Profile

PROBE_LIMIT = 5
"""In tolerances. A probe lies beyond the traffic on purpose, so a smaller error may just be that of a harder input."""


@dataclass(frozen=True, eq=False)
class Sample:
    name: str
    """Samples that share a name hold the same rows, as the steps of a decoder on one batch of prompts do."""
    feed: OnDisk
    expected: OnDisk
    profiles: Mapping[str, Profile]
    """By output. The samples proper share theirs."""
    rows: Rows = field(default_factory=Rows)
    counted: Counted = field(default_factory=dict)
    scenario: Scenario = ONCE
    leeway: float = 1
    """How many tolerances it may be off before the check fails."""
    is_derived: bool = False
    """Whether it is a rollout or a probe, which is judged alone, and not one of the samples that the verdict names."""
    change: Change | None = None
    """Set for a probe."""
    seconds: float = 0.0
    """What a run on a probe nominally takes."""
    file: str | None = None
    """The user's file that it comes from."""

    @property
    def elements(self) -> int:
        """Of its inputs and outputs. The more there are, the longer a run takes."""
        return self.feed.elements + self.expected.elements

    def row_key(self, row: int) -> tuple[str, int]:
        return self.name, int(row)

    def row_name(self, row: int | None) -> str:
        """Rows count from 0, as an index into the sample's arrays does."""
        return self.name if row is None or self.rows.count == 1 else f"row {row} of {self.name}"
