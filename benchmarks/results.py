"""What a comparison found, as data that is saved after every row."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.measure import Cost


@dataclass(frozen=True)
class Quality:
    """From the report of `onnx-fp16 verify`."""

    passed: bool
    error: float | None
    """None if an output is not finite."""
    weight_share: float
    work_share: float
    casts: int


@dataclass(frozen=True)
class Row:
    model: str
    tool: str
    outcome: str
    cost: Cost | None = None
    quality: Quality | None = None
    """None unless the result loads and runs."""
    cause: str | None = None


@dataclass
class Results:
    setting: str
    """The machine and the versions."""
    rows: list[Row] = field(default_factory=list)

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys(row.model for row in self.rows))

    def find(self, model: str, tool: str) -> Row | None:
        return next((row for row in self.rows if (row.model, row.tool) == (model, tool)), None)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> Results:
        data = json.loads(path.read_text())
        for row in data["rows"]:
            row.update(cost=row["cost"] and Cost(**row["cost"]), quality=row["quality"] and Quality(**row["quality"]))
        return cls(data["setting"], [Row(**row) for row in data["rows"]])
