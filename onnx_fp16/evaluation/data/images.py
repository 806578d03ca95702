"""A folder with a subfolder of images for each class."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby, zip_longest
from pathlib import Path

import numpy as np

from onnx_fp16.errors import InputError, warn
from onnx_fp16.evaluation.data.arrays import split
from onnx_fp16.evaluation.data.batch import Batch, Data, chunks
from onnx_fp16.evaluation.subject import Subject
from onnx_fp16.samples.file_feeds import is_shown
from onnx_fp16.samples.readers.images import SUFFIXES


def image_data(folder: Path, subject: Subject, size: int) -> Data:
    classes = {path.name: images_in(path, "**/*") for path in sorted(folder.iterdir()) if is_shown(path.name)}
    classes = {name: files for name, files in classes.items() if (folder / name).is_dir()}
    loose = images_in(folder, "*")
    # Classes take turns, since the conversion is tuned on the first batches.
    files = [file for turn in zip_longest(*classes.values()) for file in turn if file]
    if not files and not loose:
        raise InputError(f"{folder} holds neither .npz files nor images ({', '.join(SUFFIXES)}).")
    if files and loose:
        warn(f"{len(loose)} images, such as {loose[0].name}, lie in no class's folder and were left out.")
    return Data(_batches(files or loose, folder, subject, size), len(files or loose), class_order=tuple(classes))


def images_in(folder: Path, pattern: str) -> list[Path]:
    found = (path for path in folder.glob(pattern) if path.suffix.lower() in SUFFIXES and path.is_file())
    return sorted(path for path in found if all(map(is_shown, path.relative_to(folder).parts)))


def _batches(files: list[Path], folder: Path, subject: Subject, size: int) -> Iterator[Batch]:
    for chunk in chunks(files, subject.interface.fixed_rows or size):
        prepared = [(file.relative_to(folder), subject.recipes.image(file, file.parent != folder)[0]) for file in chunk]
        for _, alike in groupby(prepared, lambda item: [values.shape for values in item[1].values()]):
            names, feeds = zip(*alike, strict=True)
            values = {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}
            if len(names[0].parts) > 1:
                values["labels"] = np.array([name.parts[0] for name in names])
            yield from split(values, subject.interface, size, [name.as_posix() for name in names])
