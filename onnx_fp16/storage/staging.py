"""Makes output appear whole or not at all.

Files are written to a hidden folder beside their destination, and renamed into place once complete.
"""

from __future__ import annotations

import glob
import hashlib
import os
import secrets
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from onnx import ModelProto

from onnx_fp16.errors import InputError
from onnx_fp16.storage import tensors
from onnx_fp16.storage.contents import all_tensors
from onnx_fp16.storage.writer import data_path


def check_targets(targets: Iterable[Path], sources: Collection[Path], force: bool) -> None:
    """Refuse to replace a source at all, and anything else without `force`."""
    present = [target for target in targets if os.path.lexists(target)]
    for target in present:
        if target.exists() and any(source.exists() and target.samefile(source) for source in sources):
            raise InputError(f"{target} is one of the source files, which are never changed. Choose another.")
        if target.exists() and not target.is_file():
            raise InputError(f"{target} is a folder or a device; the path of a file is needed.")
    if present and not force:
        raise InputError(f"{present[0]} already exists. Use --force (force=True) to replace it.")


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


def publish(staging: Path, out_folder: Path) -> None:
    """Move every file under `staging` to the same place under `out_folder`."""
    files = sorted(path for path in staging.rglob("*") if path.is_file())
    models = [path for path in files if data_path(path) in files]
    data_files = [data_path(path) for path in models]
    # Graphs go last: once one is there, so is all that it needs.
    for path in sorted(files, key=lambda path: path in models or path.suffix == ".onnx"):
        target = out_folder / path.relative_to(staging)
        target.parent.mkdir(parents=True, exist_ok=True)
        if path in models:
            _publish_with_data(path, target)
        elif path not in data_files:
            path.replace(target)


def move_model(path: Path, destination: Path) -> None:
    """Move a model that is alone in its folder, with its external data, and remove that folder."""
    for file in path.parent.iterdir():
        file.replace(destination.with_name(file.name))
    path.parent.rmdir()


def copy_model(path: Path, destination: Path) -> None:
    """Copy a model that this package wrote. Its external data is copied too, under the name that suits the copy."""
    if data_path(path).exists():
        shutil.copyfile(data_path(path), data_path(destination))
        destination.write_bytes(_relocated(path, data_path(destination).name))
    else:
        shutil.copyfile(path, destination)


def write_text(path: Path, text: str) -> None:
    """Replace `path` in one step."""
    with staged(path.parent, path.name) as staging:
        (staging / path.name).write_text(text, encoding="utf-8", errors="backslashreplace")
        publish(staging, path.parent)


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
