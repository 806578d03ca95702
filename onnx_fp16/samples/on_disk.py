"""Arrays that wait in the run's temporary folder, so that only one sample is in memory at a time."""

from __future__ import annotations

import pickle
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from onnx_fp16.storage.scratch import Scratch


class OnDisk:
    """A feed, or a model's outputs. The file holds a pickle of each value, which only this run can write."""

    def __init__(self, values: dict[str, Any], scratch: Scratch) -> None:
        self._offsets = {}
        with tempfile.NamedTemporaryFile(dir=scratch.folder, delete=False) as stream:
            for name, value in values.items():
                self._offsets[name] = stream.tell()
                pickle.dump(value, stream, pickle.HIGHEST_PROTOCOL)
        self._path = Path(stream.name)
        self.names = list(values)
        self.shapes = {name: value.shape for name, value in values.items() if isinstance(value, np.ndarray)}
        self.elements = sum(values[name].size for name in self.shapes)

    def load(self) -> dict[str, Any]:
        with self._path.open("rb") as stream:
            return {name: pickle.load(stream) for name in self.names}

    def load_one(self, name: str) -> Any:
        with self._path.open("rb") as stream:
            stream.seek(self._offsets[name])
            return pickle.load(stream)
