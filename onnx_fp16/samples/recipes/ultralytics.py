"""What an export by Ultralytics says about itself, in the graph's metadata."""

from __future__ import annotations

import ast
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

_LARGEST_SIDE = 2**14


@dataclass(frozen=True)
class Ultralytics:
    task: str
    size: tuple[int, int]
    """The height and width of its images."""
    class_names: dict[int, str]
    keypoint_values: int
    """How many numbers follow a box's scores, for a pose."""

    @classmethod
    def of(cls, metadata: Mapping[str, str]) -> Ultralytics | None:
        size, names, keypoints = (_literal(metadata.get(key, "")) for key in ("imgsz", "names", "kpt_shape"))
        size = [size, size] if isinstance(size, int) else size
        if not (_are_sizes(size) and len(size) == 2 and isinstance(names, dict)):
            return None
        class_names = {number: str(name) for number, name in names.items() if isinstance(number, int)}
        values = math.prod(keypoints) if _are_sizes(keypoints) else 0
        return cls(metadata.get("task", "detect"), (size[0], size[1]), class_names, values)

    @property
    def recipe(self) -> str:
        return "centre" if self.task == "classify" else "yolo"


def _literal(text: str) -> Any:
    with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return ast.literal_eval(text)
    return None


def _are_sizes(values: Any) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(n, int) and 0 < n <= _LARGEST_SIDE for n in values)
