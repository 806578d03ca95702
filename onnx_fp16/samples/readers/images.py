"""Image files, through Pillow."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from onnx_fp16 import files
from onnx_fp16.errors import InputError
from onnx_fp16.libraries import explained, require

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")


def read_image(path: Path) -> Image:
    """An image file in 8-bit RGB, turned as its EXIF data says."""
    files.note_read(path)
    require("Reading images", "PIL")
    from PIL import Image, ImageOps

    with explained(f"{path} could not be read as an image"), Image.open(path) as image:
        upright = ImageOps.exif_transpose(image)
        # Pillow would clip these at 255, and so make nearly every such picture white.
        if upright.mode.startswith("I;16"):
            upright = Image.fromarray(np.round(np.asarray(upright) / 257).astype(np.uint8))
        elif upright.mode in ("I", "F"):
            kind = "integers" if upright.mode == "I" else "floats"
            raise InputError(
                f"{path} holds signed or 32-bit {kind}, so nothing says which value is white. "
                "Save it with 8 or 16 bits a pixel."
            )
        return upright.convert("RGB")
