"""Draws what each precision found on one image, for the HTML report."""

from __future__ import annotations

import base64
import io
from collections.abc import Mapping
from pathlib import Path

from onnx_fp16.evaluation.boxes.objects import Objects
from onnx_fp16.samples.readers.images import read_image

_LONGER_SIDE = 640


def drawn(path: Path, objects: Objects, class_names: Mapping[int, str]) -> str:
    """A PNG in base64."""
    from PIL import ImageDraw, ImageOps

    image = read_image(path)
    shown = ImageOps.contain(image, (_LONGER_SIDE, _LONGER_SIDE))
    pen, boxes = ImageDraw.Draw(shown), objects.boxes * shown.width / image.width
    for (left, top, right, bottom), kind, score in zip(
        boxes.tolist(), objects.classes.tolist(), objects.scores, strict=True
    ):
        pen.rectangle((min(left, right), min(top, bottom), max(left, right), max(top, bottom)), outline="lime", width=2)
        pen.text(
            (left + 4, top + 2),
            f"{class_names.get(kind, kind)} {score:.2f}",
            "white",
            stroke_width=1,
            stroke_fill="black",
        )
    shown.save(stream := io.BytesIO(), "PNG")
    return base64.b64encode(stream.getvalue()).decode()
