"""Labels for object detection in YOLO's format: a text file for each image, with a line for each object."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnx_fp16.errors import InputError
from onnx_fp16.samples.readers.images import read_image
from onnx_fp16.samples.readers.texts import filled_lines

_SLACK = 0.01  # Tools round coordinates, so they may lie a little outside the image.


def as_coco(images: Sequence[Path], class_names: Mapping[int, str], keypoint_values: int) -> dict[str, Any] | None:
    """The images' ids are their positions. None if no image has labels; otherwise one without any has no objects."""
    labelled = {number: labels for number, image in enumerate(images) if (labels := _labels_of(image))}
    boxes: list[dict[str, Any]] = []
    for number, labels in labelled.items():
        width, height = read_image(images[number]).size
        for line, text in filled_lines(labels):
            kind, corners = _object(text, keypoint_values, f"{labels}, line {line}")
            if class_names and kind not in class_names:
                raise InputError(
                    f"{labels}, line {line}: the model has no class {kind}, but only {len(class_names)} classes."
                )
            left, top, right, bottom = (corners * [width, height, width, height]).tolist()
            boxes.append({"image_id": number, "category_id": kind, "bbox": [left, top, right - left, bottom - top]})
    categories = [{"id": kind} for kind in sorted({box["category_id"] for box in boxes})]
    entries = [{"id": number} for number in range(len(images))]
    return {"images": entries, "annotations": boxes, "categories": categories} if labelled else None


def _labels_of(image: Path) -> Path | None:
    """Beside the image, or at its place in the folder `labels` that stands beside `images`."""
    beside = Path(os.path.abspath(image)).with_suffix(".txt")  # noqa: PTH100  # Links are left as they are.
    homes = (parent for parent in beside.parents if parent.name.lower() == "images")
    places = [beside, *(home.with_name("labels") / beside.relative_to(home) for home in homes)]
    places.append(beside.parent / "labels" / beside.name)
    return next((path for path in places if path.is_file()), None)


def _object(text: str, keypoint_values: int, place: str) -> tuple[int, np.ndarray]:
    """A line has a class, and then a centre and a size or the points of an outline, all as shares of the image."""
    try:
        kind, *numbers = map(float, text.replace(",", " ").split())
    except ValueError:
        kind, numbers = -1.0, []
    is_outline = len(numbers) >= 6 and len(numbers) % 2 == 0 and len(numbers) != 4 + keypoint_values
    values = np.array(numbers if is_outline else numbers[:4])
    if len(values) < 4 or kind < 0 or not kind.is_integer() or not (abs(values - 0.5) <= 0.5 + _SLACK).all():
        raise InputError(f"{place}: expected a class number, and then x, y, width and height from 0 to 1.")
    if is_outline:
        points = values.reshape(-1, 2)
        return int(kind), np.concatenate([points.min(axis=0), points.max(axis=0)])
    return int(kind), np.concatenate([values[:2] - values[2:] / 2, values[:2] + values[2:] / 2])
