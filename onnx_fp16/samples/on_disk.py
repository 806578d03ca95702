"""Arrays that wait in the run's temporary folder, so that only one sample is in memory at a time."""

from __future__ import annotations

import pickle
import tempfile
from pathlib import Path
from typing import Any

from onnx_fp16.storage.scratch import Scratch


class OnDisk:
    """A feed, or a model's outputs. The file is a pickle that only this run can write."""

    def __init__(self, values: dict[str, Any], scratch: Scratch) -> None:
        with tempfile.NamedTemporaryFile(dir=scratch.folder, delete=False) as stream:
            pickle.dump(values, stream, pickle.HIGHEST_PROTOCOL)
        self._path = Path(stream.name)

    def load(self) -> dict[str, Any]:
        with self._path.open("rb") as stream:
            return pickle.load(stream)
