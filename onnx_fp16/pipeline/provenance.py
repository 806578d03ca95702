"""What a report records so that a reader can tell exactly what was checked, and with what."""

from __future__ import annotations

import hashlib
import importlib.metadata
import platform
from collections.abc import Iterable, Sequence
from pathlib import Path

from onnx_fp16.runtime.feeds import arrays
from onnx_fp16.runtime.providers import DISTRIBUTIONS, installed_runtimes
from onnx_fp16.samples.on_disk import OnDisk


def digests_of_files(paths: Iterable[Path]) -> dict[str, str]:
    """The SHA-256 of each file, by its name. Files that share a name go by their paths."""
    files = list(dict.fromkeys(paths))
    names = [path.name for path in files]
    has_twins = len(set(names)) < len(names)
    digests = {}
    for path in files:
        with path.open("rb") as stream:
            digests[str(path) if has_twins else path.name] = hashlib.file_digest(stream, "sha256").hexdigest()
    return digests


def digests_of_feeds(feeds: Sequence[tuple[str, OnDisk]]) -> dict[str, str]:
    """For samples that came from no file: the SHA-256 of each one's names, types, shapes and values."""
    digests = {}
    for name, feed in feeds:
        digest = hashlib.sha256()
        for key in sorted(feed.names):
            for array in arrays(feed.load_one(key)):
                digest.update(repr((key, array.dtype.name, array.shape)).encode())
                digest.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
        digests[name] = digest.hexdigest()
    return digests


def versions() -> dict[str, str]:
    own = {name: importlib.metadata.version(name) for name in ("onnx-fp16", "onnx", "numpy")}
    return {**own, **installed_runtimes(), "python": platform.python_version()}


def of_onnxruntime(versions: dict[str, str]) -> str:
    """Its version among the `versions`, whichever of its distributions is installed."""
    return next((versions[name] for name in DISTRIBUTIONS if name in versions), "")
