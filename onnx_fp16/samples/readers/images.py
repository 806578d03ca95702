"""Image files, through Pillow."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from onnx_fp16.libraries import explained, require

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")


def read_image(path: Path) -> Image:
    """An image file in RGB, turned as its EXIF data says."""
    require("Reading images", "PIL")
    from PIL import Image, ImageOps

    with explained(f"{path} could not be read as an image"), Image.open(path) as image:
        return ImageOps.exif_transpose(image).convert("RGB")
