"""Makes output appear whole or not at all.

Files are written to a hidden folder beside their destination, and renamed into place once complete.
"""

from __future__ import annotations

import glob
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from onnx import ModelProto

from onnx_fp16 import files
from onnx_fp16.errors import InputError
from onnx_fp16.storage import tensors
from onnx_fp16.storage.contents import all_tensors
from onnx_fp16.storage.folder import INCOMPLETE
from onnx_fp16.storage.writer import data_path

OUTPUT = "the output"
"""What the register of files calls the converted model."""


@contextmanager
def staged(out_folder: Path, name: str) -> Iterator[Path]:
    """Yield an empty hidden folder in `out_folder`, where the output called `name` is prepared.

    The folder's name is fixed, so that the next run clears what a killed one left.
    """
    home = out_folder / f".onnx-fp16-{hashlib.sha256(os.fsencode(name)).hexdigest()[:12]}.partial"
    created = [folder for folder in (out_folder, *out_folder.parents) if not folder.exists()]
    with ExitStack() as cleanup:
        cleanup.callback(_remove_empty, created)
        lock = FileLock(home / "lock", timeout=0)
        try:
            home.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(f"Another run is writing {out_folder / name}.") from None
        except OSError as error:
            raise InputError(f"Cannot write in {out_folder}: {error.strerror or error}.") from None
        cleanup.callback(shutil.rmtree, home, ignore_errors=True)
        cleanup.callback(lock.release)
        shutil.rmtree(home / "files", ignore_errors=True)
        (home / "files").mkdir()
        yield home / "files"


def reserve_all(staging: Path, out_folder: Path, purpose: str) -> dict[Path, Path]:
    """For each file under `staging`, the same place under `out_folder`. Graphs come last, after all that they need."""
    staged_files = sorted(
        (path for path in staging.rglob("*") if path.is_file()), key=lambda p: (p.suffix == ".onnx", p)
    )
    targets = {path: out_folder / path.relative_to(staging) for path in staged_files}
    for target in targets.values():
        files.reserve(target, purpose)
    return targets


def publish_file(staged_file: Path, target: Path, purpose: str) -> None:
    """Move a file into its place, with its external data if it is a model that has some."""
    reserve_all(staged_file.parent, target.parent, purpose)
    if data_path(staged_file).exists():
        _publish_with_data(staged_file, target)
    else:
        staged_file.replace(target)


def publish_folder(staging: Path, out_folder: Path, purpose: str) -> None:
    """Move every file under `staging` to the same place under `out_folder`, or none of them.

    All old files are put aside before a new one comes, so that old and new ones never lie together. An error or an
    interrupt brings the old ones back. Only a kill cannot, and then a note in the folder says what is incomplete.
    """
    targets, note, aside = (
        reserve_all(staging, out_folder, purpose),
        out_folder / INCOMPLETE,
        staging.with_name("replaced"),
    )
    was_incomplete = note.exists()
    shutil.rmtree(aside, ignore_errors=True)
    aside.mkdir()
    moves = [(old, aside / str(at)) for at, old in enumerate(reversed(targets.values())) if os.path.lexists(old)]
    moves += targets.items()
    new_folders = sorted({folder for target in targets.values() for folder in target.parents if not folder.exists()})
    done: list[tuple[Path, Path]] = []
    try:
        listed = "".join(f"{target.relative_to(out_folder).as_posix()}\n" for target in targets.values())
        note.write_text(
            f"onnx-fp16 was stopped as it replaced these files. Run it again with --force.\n{listed}",
            "utf-8",
            "backslashreplace",
        )
        for folder in new_folders:
            folder.mkdir()
        for origin, destination in moves:
            done.append((origin, destination))
            origin.replace(destination)
    except BaseException as error:
        for origin, destination in reversed(done):
            if not os.path.lexists(origin):
                destination.replace(origin)
        _remove_empty(reversed(new_folders))
        if not was_incomplete:
            note.unlink(missing_ok=True)
        if isinstance(error, OSError):
            raise InputError(f"Cannot write in {out_folder}: {error.strerror or error}. It is as it was.") from None
        raise
    note.unlink()


def copy_model(path: Path, destination: Path) -> None:
    """Copy a model that this package wrote. Its external data is copied too, under the name that suits the copy."""
    if data_path(path).exists():
        shutil.copyfile(data_path(path), data_path(destination))
        destination.write_bytes(_relocated(path, data_path(destination).name))
    else:
        shutil.copyfile(path, destination)


def write_text(path: Path, text: str, purpose: str) -> None:
    """Replace `path` in one step."""
    with staged(path.parent, path.name) as staging:
        (staging / path.name).write_text(text, encoding="utf-8", errors="backslashreplace")
        publish_file(staging / path.name, path, purpose)


def _publish_with_data(model: Path, target: Path) -> None:
    """Two files cannot be replaced at once, so an old pair gives way to a bridge first.

    The bridge is the new model, reading its data under a spare name. At every moment `target` is
    then a whole model, the old one or the new.
    """
    prefix = f".{data_path(target).name}.bridge-"
    if target.exists() and data_path(target).exists():
        spare = target.with_name(prefix + secrets.token_hex(4))  # A killed run's may still be in use.
        bridge = model.with_name(model.name + ".bridge")
        shutil.copyfile(data_path(model), bridge)  # onnx refuses a data file that has a second link.
        bridge.replace(spare)
        bridge.write_bytes(_relocated(model, spare.name))
        bridge.replace(target)
    data_path(model).replace(data_path(target))
    model.replace(target)
    for spare in target.parent.glob(glob.escape(prefix) + "*"):
        spare.unlink()


def _relocated(path: Path, location: str) -> bytes:
    model = ModelProto.FromString(path.read_bytes())
    for tensor, _ in all_tensors(model):
        if tensors.is_reference(tensor):
            tensors.refer(tensor, tensors.span(tensor)._replace(path=location))
    return model.SerializeToString()


def _remove_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()
