"""What an evaluation found. Field names are the keys of the JSON report."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from onnx_fp16.report import Report
from onnx_fp16.report.data import Json, Shown

PRECISIONS = ("fp32", "fp16")


@dataclass(frozen=True)
class WorstImage:
    """The image on which a detector's boxes differ most."""

    place: str
    drawings: dict[str, str] = field(repr=False)
    """For each precision, a PNG in base64. They are in the HTML report alone."""


@dataclass(frozen=True, kw_only=True)
class Evaluation(Json, Shown):
    """The result of `evaluate`. docs/evaluation.md explains each field."""

    source: str
    method: str | None
    """Where fp16 ran. None if only fp32 did."""
    rows: int
    output: str
    metrics: dict[str, dict[str, Any]]
    """For each: `fp32`, `fp16`, `difference` and `higher_is_better`. What was not measured is None."""
    changed_count: int | None = None
    changed: list[dict[str, Any]] = field(default_factory=list, repr=False)
    non_finite_rows: dict[str, int] = field(default_factory=dict)
    reference_is_fp16: bool = False
    worst_image: WorstImage | None = None
    padded_batches: int = 0
    max_drop: float | None = None
    failures: list[str] = field(default_factory=list)
    conversion: Report | None = field(default=None, repr=False)
    runtime: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)

    @property
    def verdict(self) -> str | None:
        """Against `max_drop`, if one was given."""
        return None if self.max_drop is None else "failed" if self.failures else "passed"

    def to_dict(self) -> dict[str, Any]:
        conversion = self.conversion.to_dict() if self.conversion else None
        worst = self.worst_image and self.worst_image.place
        return super().to_dict() | {"verdict": self.verdict, "conversion": conversion, "worst_image": worst}

    def _summary(self) -> str:
        from onnx_fp16.evaluation.text import summary

        return summary(self)

    def _page(self) -> str:
        from onnx_fp16.evaluation.pages import html

        return html(self)
