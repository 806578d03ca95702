"""Fetches `hf://OWNER/REPO/PATH.onnx` into Hugging Face's cache."""

from __future__ import annotations

import posixpath
from pathlib import Path

from onnx_fp16.errors import InputError
from onnx_fp16.progress import advance

PREFIX = "hf://"


def local_path(name: str) -> Path:
    """The file that `name` means: itself, or a download."""
    if not name.startswith(PREFIX):
        return Path(name)
    parts = name.removeprefix(PREFIX).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise InputError(f"an address on Hugging Face has the form {PREFIX}OWNER/REPO/PATH.onnx.")
    return _download(f"{parts[0]}/{parts[1]}", parts[2])


def fetch_beside(name: str, location: str) -> None:
    """If the model `name` is on the hub, download the data file that it names."""
    if name.startswith(PREFIX):
        local_path(posixpath.join(posixpath.dirname(name), location))


def _download(repository: str, filename: str) -> Path:
    from huggingface_hub import hf_hub_download

    advance(f"download {filename}")
    try:
        return Path(hf_hub_download(repository, filename))
    except Exception as error:  # The hub client and its HTTP library share no narrower base.
        reason = " ".join(str(error).split()) or type(error).__name__
        raise InputError(f"cannot download {filename} from {repository}: {reason}") from None
