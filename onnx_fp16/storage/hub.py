"""Fetches files from Hugging Face into its cache, and says what to do when that fails."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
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


def size_of(address: Address) -> int:
    """0 if the hub does not say."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    with suppress(InputError), _explained(address.repository, address.revision, address.path):
        return get_hf_file_metadata(hf_hub_url(address.repository, address.path, revision=address.revision)).size or 0
    return 0


class Snapshot(NamedTuple):
    folder: Path
    """In the cache."""
    names: list[str]
    """All files of the commit. If the hub could not be asked, those that are in the cache."""


def snapshot(repository: str, revision: str | None, patterns: Sequence[str]) -> Snapshot:
    """Download the files that match `patterns`, all from one commit."""
    from huggingface_hub import list_repo_files, snapshot_download

    try:
        with _explained(repository, revision):
            names = list_repo_files(repository, revision=revision)
    except InputError as error:
        try:
            folder = Path(snapshot_download(repository, revision=revision, allow_patterns=[], local_files_only=True))
        except OSError:
            raise error from None
        return Snapshot(folder, sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file()))

    wanted = [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]
    first, *others = wanted or [".gitattributes" if ".gitattributes" in names or not names else names[0]]
    file = download(Address(repository, revision, first))
    for name in others:
        download(Address(repository, revision_of(file) or revision, name))
    return Snapshot(file.parents[first.count("/")], names)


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
    if isinstance(error, errors.LocalEntryNotFoundError | errors.OfflineModeIsEnabled) or _is_unreachable(error):
        if constants.HF_HUB_OFFLINE:
            return "it is not in the cache, and HF_HUB_OFFLINE is set. Fetch it once without that setting."
        return "it is not in the cache, and Hugging Face cannot be reached. Check the connection."
    if isinstance(error, errors.EntryNotFoundError):
        return "the model has no such file. Check the path against its list of files."
    return " ".join(str(error).split()) or type(error).__name__


def _is_unreachable(error: Exception) -> bool:
    """The hub client has changed its HTTP library more than once. In each, this is the name of such errors' base."""
    return any(base.__name__ in ("TransportError", "ConnectionError") for base in type(error).__mro__)
