"""Samples that need no effort: a few texts, photographs and spoken sentences."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples import media
from onnx_fp16.samples.lazy_feeds import Feeds, LazyFeeds, with_origin_of
from onnx_fp16.samples.preprocessing import Modality, Preprocessor
from onnx_fp16.samples.random_batches import random_batches
from onnx_fp16.samples.readers.audio import read_audio
from onnx_fp16.samples.readers.texts import Text

if TYPE_CHECKING:
    from PIL.Image import Image

MAIN_INPUTS: dict[str, Modality] = {
    "pixel_values": "image",
    "input_values": "audio",
    "input_features": "audio",
    "input_ids": "text",
}

_PASSAGE = (
    "The harbour at Bergen froze only twice in the twentieth century. In the winter of 1942, Ingrid Dahl, "
    "a clerk at the Norwegian Meteorological Institute, walked across it with a thermometer and a notebook, "
    "and wrote down a reading every fifty paces. Her figures were forgotten until 2009, when a student "
    "from Lagos found them in a box marked 'receipts'.\n\nThey turned out to matter. Salt water freezes at "
    "about -1.9 °C, but the fresh water that runs off the mountains lies on top of it and freezes sooner; "
    'so the ice says more about rain in November than about cold in January. "We had been asking the wrong '
    'question," said Professor Okafor, who now leads a team of 14 at the University of Edinburgh. The '
    "European Space Agency has since spent $3.5 million to repeat the walk by satellite."
)

# No batch has two rows: exports are traced with two, and checked on these.
_TEXT_BATCHES: list[list[Text]] = [
    [_PASSAGE],
    [
        "I loved every minute of this film, and the ending made me cry.",
        "Terrible service. Never again!",
        "Translate English to German: The house is wonderful, but the garden is too small for our dog.",
    ],
    [
        "how long to boil an egg",
        "def mean(xs):\n    return sum(xs) / len(xs)  # TODO: empty lists",
        "Où est la gare ? Der Zug fährt um 18:45 ab. 東京は雨です。",
        "Maria Lopez joined Siemens in Munich on 3 May 2021; write to maria@example.com for details.",
    ],
]
_PAIRS: list[Text] = [
    ("Who walked across the harbour?", _PASSAGE.split("\n")[0]),
    ("A man is playing a guitar.", "Someone is making music."),
    ("What is the capital of Peru?", "Lima, on the Pacific coast, is the capital and largest city of Peru."),
]


def builtin_batches(
    preprocessor: Preprocessor, main_inputs: Sequence[str], *, generates: bool = False, reads_text: bool = False
) -> list[Feed]:
    """Batches of several sizes and lengths, padded where the model can be given padding.

    A model that `reads_text` turns a picture into words, and gets a picture of writing too.
    """
    return list(joined([_batches_of(preprocessor, main, generates, reads_text) for main in main_inputs]))


def joined(by_kind: Sequence[Feeds]) -> LazyFeeds:
    """Batches for a model that takes several kinds of input, with as many rows of each kind as the last one has."""

    def batch(at: int) -> Feed:
        parts = [kind[at % len(kind)] for kind in by_kind]
        rows = range(len(next(iter(parts[-1].values()))))
        others = {name: values.take(rows, axis=0, mode="wrap") for part in parts[:-1] for name, values in part.items()}
        feed = others | {name: values for name, values in parts[-1].items() if name not in others}
        return with_origin_of(parts[longest], feed)

    longest = max(range(len(by_kind)), key=lambda kind: len(by_kind[kind]))
    return LazyFeeds(partial(batch, at) for at in range(len(by_kind[longest])))


def _batches_of(preprocessor: Preprocessor, main_input: str, generates: bool, reads_text: bool) -> list[Feed]:
    modality = MAIN_INPUTS[main_input]
    if not preprocessor.has_files(modality):
        return random_batches(main_input, preprocessor.model_config, generates=generates)
    if modality == "text":
        if generates:
            return [preprocessor.texts(batch, padding_side="left") for batch in _TEXT_BATCHES]
        return [preprocessor.texts(batch) for batch in (*_TEXT_BATCHES, _PAIRS)]
    if modality == "image":
        wide, tall = photographs()
        if reads_text:
            wide = [rendered_line("TOTAL DUE 42.50"), rendered_line("The harbour froze twice"), wide[0]]
        return [preprocessor.images(wide), preprocessor.images([tall])]
    rate = preprocessor.sampling_rate
    speech = read_audio(media.SPEECH, rate)
    parts = [speech[: 4 * rate], speech[4 * rate : 7 * rate] / 4, speech[-2 * rate :]]
    return [preprocessor.audio([speech]), preprocessor.audio(parts)]


def photographs() -> tuple[list[Image], Image]:
    """Three wide views of one size, and a tall one."""
    temple, flower = media.photographs()
    return [temple, flower, temple.crop((0, 100, 330, 320)).resize(temple.size)], flower.crop((180, 0, 480, 420))


def rendered_line(text: str) -> Image:
    """Black letters on white, cropped as a line of a scanned page is."""
    from PIL import Image, ImageDraw, ImageFont

    font, margin = ImageFont.load_default(40), 10
    _, _, right, bottom = font.getbbox(text)
    line = Image.new("RGB", (int(right) + 2 * margin, int(bottom) + 2 * margin), "white")
    ImageDraw.Draw(line).text((margin, margin), text, fill="black", font=font)
    return line
