"""Labels for object detection in COCO's format."""

import json
from collections import defaultdict
from collections.abc import Mapping
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from onnx_fp16.errors import InputError, warn
from onnx_fp16.evaluation.classes import PLACEHOLDER
from onnx_fp16.evaluation.data.images import images_in
from onnx_fp16.libraries import explained, require
from onnx_fp16.samples.readers.columns import key
from onnx_fp16.samples.readers.texts import lines

Found = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Boxes by their corners, the model's class numbers, and scores."""

_AS_GOOD = 0.5
"""With the right classes, a detector keeps at least this share of the score that it gets if classes do not count."""


class Annotations:
    """Labels in COCO's layout, whose categories are the model's class numbers."""

    def __init__(self, path: Path, content: dict[str, Any], files: Mapping[Any, Path]) -> None:
        """`files` has the images by their ids."""
        self._path, self._content, self.files = path, content, files
        with explained(f"{path} is not in COCO's format"):
            for number, box in enumerate(content["annotations"], 1):
                box.update({"iscrowd": 0, "area": box["bbox"][2] * box["bbox"][3], **box, "id": number})
            self._categories = {category["id"]: category["id"] for category in content["categories"]}

    def mean_average_precision(self, by_image: Mapping[Any, Found]) -> float | None:
        """Over thresholds of intersection over union from 0.5 to 0.95, as pycocotools computes it."""
        return self._score(by_image, by_class=True)

    def _score(self, by_image: Mapping[Any, Found], by_class: bool) -> float | None:
        """Unless it is `by_class`, a box counts whatever its class."""
        require("Mean average precision", "pycocotools", extra="detection")
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval

        any_category = next(iter(self._categories.values()), None)
        results = [
            {"image_id": image, "category_id": category, "bbox": [x, y, x2 - x, y2 - y], "score": score}
            for image, found in by_image.items()
            for (x, y, x2, y2), kind, score in zip(*(part.tolist() for part in found), strict=True)
            if (category := self._categories.get(kind) if by_class else any_category) is not None
        ]
        if not results:
            return 0.0
        with explained(f"{self._path} could not be used as labels"), redirect_stdout(StringIO()):
            truth = COCO()
            truth.dataset = {"info": {}, **self._content}
            truth.createIndex()
            scoring = COCOeval(truth, truth.loadRes(results), "bbox")
            scoring.params.imgIds = list(by_image)
            scoring.params.useCats = int(by_class)
            scoring.evaluate()
            scoring.accumulate()
            scoring.summarize()
        return float(scoring.stats[0]) if scoring.stats[0] >= 0 else None


class CocoAnnotations(Annotations):
    """Those of a COCO file, whose categories are matched to the model's classes by name."""

    def __init__(self, path: Path, content: dict[str, Any], folder: Path, class_names: Mapping[int, str]) -> None:
        with explained(f"{path} is not in COCO's format"):
            named = {image["id"]: PureWindowsPath(image["file_name"]).parts for image in content["images"]}
            categories = {key(category["name"]): category["id"] for category in content["categories"]}
        super().__init__(path, content, _files_named(named, folder, path))
        if not self.files:
            raise InputError(f"{folder} holds none of the images that {path.name} names.")
        if len(self.files) < len(named):
            warn(f"{folder} holds {len(self.files)} of the {len(named)} images that {path.name} names.")
        by_name = {n: categories[key(name)] for n, name in class_names.items() if key(name) in categories}
        self._is_guessed, self._categories = not by_name, by_name or self._categories
        self._own_names = [name for name in class_names.values() if not PLACEHOLDER.fullmatch(name)]
        if by_name and (unknown := sorted(categories.keys() - set(map(key, class_names.values())))):
            warn(f"The model has no class for {len(unknown)} categories of {path.name}, such as {unknown[0]!r}.")

    @classmethod
    def find(cls, folder: Path, class_names: Mapping[int, str]) -> "Annotations | None":
        found = []
        for path in sorted(folder.rglob("[!.]*.[jJ][sS][oO][nN]")):
            with explained(f"{path} is not JSON"):
                content = json.loads("".join(lines(path)))
            if isinstance(content, dict) and "annotations" in content:
                found.append((path, content))
        if len(found) > 1:
            raise InputError(f"{folder} holds both {found[0][0].name} and {found[1][0].name}. Keep one set of labels.")
        return cls(*found[0], folder, class_names) if found else None

    def mean_average_precision(self, by_image: Mapping[Any, Found]) -> float | None:
        if self._is_guessed and self._own_names:
            raise self._mismatch(f"The model's classes have other names, such as {self._own_names[0]!r}")
        found = self._score(by_image, by_class=True)
        if self._is_guessed:
            if found is not None and found < _AS_GOOD * (self._score(by_image, by_class=False) or 0):
                raise self._mismatch("Taken by their numbers, the boxes that the model finds have the wrong classes")
            warn(f"The model names no classes, so those of {self._path.name} are taken by their numbers.")
        return found

    def _mismatch(self, evidence: str) -> InputError:
        return InputError(
            f"No category in {self._path.name} has the name of one of the model's classes. {evidence}. "
            "Name the categories as the model does, in its metadata or in `id2label` of its config.json."
        )


def _files_named(named: Mapping[Any, tuple[str, ...]], folder: Path, labels: Path) -> dict[Any, Path]:
    """The image for each id, whose `file_name` is given in its parts.

    That is a path from the folder or from the labels. Failing that, COCO leaves the first folders open, so either of
    the two paths may be the end of the other.
    """
    by_name = defaultdict(list)
    for file in images_in(folder, "**/*"):
        by_name[file.name].append(file)
    found: dict[Any, Path] = {}
    ids: dict[Path, Any] = {}
    for number, parts in named.items():
        alike = by_name[parts[-1]] if parts else []
        exact = (home.joinpath(*parts) for home in (folder, labels.parent))
        fitting = [file for file in exact if file in alike][:1] or [
            file
            for file in alike
            if all(a == b for a, b in zip(parts[::-1], file.relative_to(folder).parts[::-1], strict=False))
        ]
        if len(fitting) > 1:
            raise InputError(
                f"{labels.name} names {'/'.join(parts)!r}, which may be {fitting[0]} or {fitting[1]}. Give its path."
            )
        if fitting and named[ids.setdefault(fitting[0], number)] != parts:
            raise InputError(f"{labels.name} has two images that may be {fitting[0]}. Follow its paths.")
        if fitting:
            found[number] = fitting[0]
    return found
