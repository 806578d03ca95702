"""The photographs, drawn text and speech that come with the package. They need no extra."""

from __future__ import annotations

import textwrap
import wave
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image

SPEECH = Path(__file__).with_name("speech.wav")

_SENTENCES = (
    "The harbour froze twice in 1987, and nobody sailed before March.",
    "TOTAL DUE 42.50 (incl. 19% VAT)",
    "Quick wax jugs vex bold nymphs; why did Jack fix my quartz sphinx?",
    "Platform 6B: the 18:45 to Oslo is running late.",
    "Keep this receipt, since returns without it will be refused.",
)
_LEAST_LETTER, _PAGE_LETTER = 8, 22  # In pixels.
_TALLEST_LINE = 64


@cache
def photographs() -> tuple[Image, Image]:
    from PIL import Image

    temple, flower = (
        Image.open(Path(__file__).with_name(name)).convert("RGB") for name in ("temple.jpg", "flower.jpg")
    )
    return temple, flower


def photograph(height: int, width: int, rng: np.random.Generator) -> Image:
    """A random view of one of the photographs."""
    from PIL import ImageOps

    whole, centre = photographs()[rng.integers(2)], (rng.random(), rng.random())
    return ImageOps.fit(whole, (width, height), bleed=rng.uniform(0, 0.25), centering=centre)


def writing(height: int, width: int, rng: np.random.Generator) -> Image:
    """A printed page, or one line if it is only as tall as that. Ink, paper and sharpness vary as in scans."""
    from PIL import Image, ImageDraw, ImageFilter, ImageFont

    ink, paper = (tuple(rng.integers(*levels, 3).tolist()) for levels in ((0, 100), (170, 256)))
    if rng.random() < 0.25:
        ink, paper = paper, ink
    is_line = height <= _TALLEST_LINE
    size = max(int((0.65 * height if is_line else _PAGE_LETTER) * rng.uniform(0.8, 1.2)), _LEAST_LETTER)
    words = " ".join(rng.choice(_SENTENCES, 1 + height * width // (20 * size**2)))
    page = Image.new("RGB", (width, height), paper)
    lines = words if is_line else textwrap.fill(words, max(int(1.8 * width / size), 1))
    ImageDraw.Draw(page).text((size // 4, size // 8), lines, ink, ImageFont.load_default(size), spacing=size // 2)
    return page.filter(ImageFilter.GaussianBlur(rng.uniform(0.2, 1)))


@cache
def speech() -> np.ndarray:
    """Ten seconds at 16 kHz, within ±1."""
    with wave.open(str(SPEECH)) as sound:
        return np.frombuffer(sound.readframes(sound.getnframes()), "<i2") / 32768
