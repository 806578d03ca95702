"""Fetches files from Hugging Face into its cache, and says what to do when that fails."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from onnx_fp16.errors import InputError
from onnx_fp16.libraries import quietly
from onnx_fp16.progress import advance

PREFIX = "hf://"

# As in huggingface_hub, a revision with a slash is percent-encoded, unless it is a pull request's.
_ADDRESS = re.compile(r"hf://(?:models/)?([^/@]+/[^/@]+)(?:@(refs/pr/\d+|[^/]+))?/(.+)")


class Address(NamedTuple):
    """`hf://OWNER/REPO[@REVISION]/PATH`."""

    repository: str
    revision: str | None
    path: str

    @classmethod
    def parse(cls, text: str) -> Address:
        found = _ADDRESS.fullmatch(text)
        if not found:
            raise InputError(f"an address on Hugging Face has the form {PREFIX}OWNER/REPO[@REVISION]/PATH.onnx.")
        return cls(found[1], unquote(found[2]) if found[2] else None, found[3])

    def __str__(self) -> str:
        revision = f"@{quote(self.revision, safe='')}" if self.revision else ""
        return f"{PREFIX}{self.repository}{revision}/{self.path}"


def local_path(name: str) -> Path:
    """The file that `name` means: itself, or a download."""
    return download(Address.parse(name)) if name.startswith(PREFIX) else Path(name)


def at_revision(name: str, revision: str) -> str:
    address = Address.parse(name)
    if address.revision:
        raise InputError(f"{name} names a revision already, so leave out --revision.")
    return str(address._replace(revision=revision))


def revision_of(path: Path | None) -> str | None:
    """The commit, for a path in Hugging Face's cache, whose layout is `models--OWNER--REPO/snapshots/COMMIT/`."""
    found = re.search(r"/models--[^/]+/snapshots/([0-9a-f]{40})(/|$)", path.as_posix() if path else "")
    return found[1] if found else None


def fetch_beside(name: str, graph: Path, location: str) -> None:
    """If the model `name` is on the hub, download a data file that it names, from the commit that `graph` is of."""
    if name.startswith(PREFIX):
        address = Address.parse(name)
        path = posixpath.normpath(posixpath.join(posixpath.dirname(address.path), location))
        download(Address(address.repository, revision_of(graph) or address.revision, path))


def download(address: Address) -> Path:
    from huggingface_hub import hf_hub_download

    advance(f"download {address.path}")
    with _explained(address.repository, address.revision, address.path):
        return Path(hf_hub_download(address.repository, address.path, revision=address.revision))


def snapshot(repository: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """The model's folder in the cache, which then holds at least the files that match `patterns`."""
    from huggingface_hub import snapshot_download

    with _explained(repository, revision):
        return Path(snapshot_download(repository, revision=revision, allow_patterns=list(patterns)))


def file_names(repository: str, folder: Path) -> list[str]:
    """The files of the commit whose snapshot is `folder`. If the hub cannot be asked, those that are in the cache."""
    from huggingface_hub import list_repo_files

    try:
        with _explained(repository, None):
            return list_repo_files(repository, revision=revision_of(folder))
    except InputError:
        return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


@contextmanager
def _explained(repository: str, revision: str | None, filename: str | None = None) -> Iterator[None]:
    try:
        with quietly():
            yield
    except Exception as error:  # The hub client and its HTTP library share no narrower base.
        what = f"{filename} from {repository}" if filename else repository
        raise InputError(f"cannot download {what}: {_advice(error, repository, revision)}") from None


def _advice(error: Exception, repository: str, revision: str | None) -> str:
    from huggingface_hub import constants, errors

    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return f"the model is gated. Ask for access at {constants.ENDPOINT}/{repository}, and then {log_in}."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"it has no revision {revision!r}. Give the name of a branch or a tag, or a commit."
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"Hugging Face has no such model. Check the spelling. If the model is private, {log_in}."
    if isinstance(error, errors.LocalEntryNotFoundError | errors.OfflineModeIsEnabled):
        if constants.HF_HUB_OFFLINE:
            return "it is not in the cache, and HF_HUB_OFFLINE is set. Fetch it once without that setting."
        return "it is not in the cache, and Hugging Face cannot be reached. Check the connection."
    if isinstance(error, errors.EntryNotFoundError):
        return "the model has no such file. Check the path against its list of files."
    return " ".join(str(error).split()) or type(error).__name__
