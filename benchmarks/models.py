"""Exports a pretrained model with optimum, and makes its samples.

    python models.py NAME FOLDER

It runs in the peers' environment. FOLDER gets `model.onnx`, `calib_*.npz` to convert on, and
`eval_*.npz`, with other content, to judge on.
"""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple


class Checkpoint(NamedTuple):
    repository: str
    task: str
    file: str = "model.onnx"


MODELS = {
    "minilm": Checkpoint("sentence-transformers/all-MiniLM-L6-v2", "feature-extraction"),
    "bert_base": Checkpoint("google-bert/bert-base-uncased", "feature-extraction"),
    "flan_t5_small_encoder": Checkpoint("google/flan-t5-small", "text2text-generation", "encoder_model.onnx"),
    "resnet50": Checkpoint("microsoft/resnet-50", "image-classification"),
}

_TEXTS = {
    "calib": [
        ["A heron stood in the shallows all afternoon without catching anything."],
        ["Where can I renew a passport?", "The soup was cold, the waiter was rude, and we will not be going back."],
        [
            "Sorry, wrong number.",
            "Copper closed 2.3% lower on Monday at $8,410 a tonne, after stocks in Shanghai rose for a fifth week.",
            "To reset the router, hold the small button on its back for ten seconds, until the light turns amber.",
        ],
        [
            "The lighthouse was built in 1871, of granite that had to be landed on the rock at low tide, a few blocks "
            "a day. Three keepers lived in it by turns, and kept a diary of the weather, the passing ships and the "
            "birds that struck the lantern at night. When the lamp was automated, the diaries went to the county "
            "library, where a biologist used them to show that the thrushes now arrive nine days earlier.",
            "Translate to French: my train is late again.",
            "Vaccines teach the immune system to recognise a virus before it meets one.",
            "Best album of the year!",
        ],
    ],
    "eval": [
        ["Is it safe to freeze cooked rice, and how long does it keep?"],
        ["Fine.", "She won the final set 7-5, having saved three match points in front of a crowd of 15,000."],
        [
            "The build fails on Windows because the path to the compiler contains a space.",
            "Dear Ms. Tanaka, your order #4471 left our depot on 9 June and should reach you by Thursday.",
            "I laughed twice in two hours.",
        ],
        [
            "Glaciers move because ice under its own weight flows like a very stiff syrup, and because meltwater "
            "lets it slide over the bed. In summer, lakes on the surface can drain through a crack within an hour, "
            "lifting the whole sheet by a hand's breadth. Whether that speeds up the loss of ice over a year is "
            "still disputed, since the same water also carves channels that carry the next flood away.",
            "Summarize: the council voted to close the high street to cars on Sundays.",
            "Two adults and one child, please.",
            "The court held that the contract was void, as neither party had the right to sell the land.",
        ],
    ],
}
# Photographs that come with scikit-image.
_IMAGES = {
    "calib": [["chelsea"], ["rocket", "camera"], ["coffee", "gravel", "moon"], ["retina", "text", "brick", "cell"]],
    "eval": [["astronaut"], ["coins", "grass"], ["hubble_deep_field", "clock"], ["immunohistochemistry", "page"]],
}


def batches(checkpoint: Checkpoint, split: str) -> Iterator[Any]:
    import skimage.data
    from PIL import Image
    from transformers import AutoImageProcessor, AutoTokenizer

    if checkpoint.task == "image-classification":
        processor = AutoImageProcessor.from_pretrained(checkpoint.repository)
        for names in _IMAGES[split]:
            images = [Image.fromarray(getattr(skimage.data, name)()).convert("RGB") for name in names]
            yield processor(images, return_tensors="np")
    else:
        tokenizer = AutoTokenizer.from_pretrained(checkpoint.repository)
        yield from (tokenizer(texts, padding=True, return_tensors="np") for texts in _TEXTS[split])


def build(checkpoint: Checkpoint, target: Path) -> None:
    """The folder appears only once it is complete."""
    import numpy as np
    from optimum.exporters.onnx import main_export

    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as temporary:
        exported, folder = Path(temporary, "exported"), Path(temporary, "complete")
        main_export(checkpoint.repository, exported, checkpoint.task, library_name="transformers", do_validation=False)
        folder.mkdir()
        (exported / checkpoint.file).rename(folder / "model.onnx")
        for split in ("calib", "eval"):
            for number, batch in enumerate(batches(checkpoint, split)):
                np.savez(folder / f"{split}_{number}.npz", **batch)
        folder.rename(target)


if __name__ == "__main__":
    build(MODELS[sys.argv[1]], Path(sys.argv[2]))
