"""A folder with a subfolder of images for each class."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import groupby, zip_longest
from pathlib import Path

import numpy as np

from onnx_fp16.errors import InputError, warn
from onnx_fp16.evaluation.data.arrays import split
from onnx_fp16.evaluation.data.batch import Batch, Data, chunks
from onnx_fp16.evaluation.subject import Subject
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples.readers.images import SUFFIXES, read_image

_CHANNELS = (1, 3)


def image_data(folder: Path, subject: Subject, size: int) -> Data:
    classes = {path.name: images_in(path, "**/*") for path in sorted(folder.iterdir()) if _is_shown(path.name)}
    classes = {name: files for name, files in classes.items() if (folder / name).is_dir()}
    loose = images_in(folder, "*")
    # Classes take turns, since the conversion is tuned on the first batches.
    files = [file for turn in zip_longest(*classes.values()) for file in turn if file]
    if not files and not loose:
        raise InputError(f"{folder} holds neither .npz files nor images ({', '.join(SUFFIXES)}).")
    if files and loose:
        warn(f"{len(loose)} images, such as {loose[0].name}, lie in no class's folder and were left out.")
    return Data(_batches(files or loose, folder, subject, size), len(files or loose), class_order=tuple(classes))


def _is_shown(name: str) -> bool:
    return not name.startswith((".", "__MACOSX"))


def images_in(folder: Path, pattern: str) -> list[Path]:
    found = (path for path in folder.glob(pattern) if path.suffix.lower() in SUFFIXES and path.is_file())
    return sorted(path for path in found if all(map(_is_shown, path.relative_to(folder).parts)))


def _batches(files: list[Path], folder: Path, subject: Subject, size: int) -> Iterator[Batch]:
    prepare = preparation(subject)
    for chunk in chunks(files, subject.interface.fixed_rows or size):
        prepared = [(file.relative_to(folder), prepare(file)) for file in chunk]
        for _, alike in groupby(prepared, lambda item: [values.shape for values in item[1].values()]):
            names, feeds = zip(*alike, strict=True)
            values = {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}
            if len(names[0].parts) > 1:
                values["labels"] = np.array([name.parts[0] for name in names])
            yield from split(values, subject.interface, size, [name.as_posix() for name in names])


def preparation(subject: Subject) -> Callable[[Path], Feed]:
    interface, preprocessor = subject.interface, subject.preprocessor("image")
    spec = interface.tensors.get("pixel_values", interface.main)
    if spec is None or len(spec.shape) != 4:
        raise InputError(f"{subject.name} has no input of rank 4, so it does not take images. Give .npz feeds.")
    channels_last = spec.shape[3] in _CHANNELS and spec.shape[1] not in _CHANNELS
    channels, height, width = (spec.shape[axis] for axis in ((3, 1, 2) if channels_last else (1, 2, 3)))
    if preprocessor is None:
        scale = "scaled to 0–1" if spec.dtype.kind == "f" else "left at 0–255"
        warn(
            f"{subject.name} has no preprocessor_config.json, so images are only resized to its input and {scale}. "
            "If it was trained on normalised images, add that file or give .npz feeds."
        )

    def prepare(file: Path) -> Feed:
        if preprocessor:
            values = preprocessor.images([file])
            pixels = values.pop("pixel_values")
        else:
            values, image = {}, read_image(file).convert("L" if channels == 1 else "RGB")
            if isinstance(height, int) and isinstance(width, int):
                image = image.resize((width, height))
            pixels = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)[None]
            pixels = pixels / np.float32(255) if spec.dtype.kind == "f" else pixels
        others = {name: value for name, value in values.items() if name in interface.feedable}
        return {spec.name: pixels.transpose(0, 2, 3, 1) if channels_last else pixels, **others}

    return prepare
