"""Where an output folder's files go, so that other libraries load it without being told."""

from __future__ import annotations

import json
import math
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.errors import InputError
from onnx_fp16.report.data import HALF_LABELS
from onnx_fp16.storage.companions import companions, left_behind
from onnx_fp16.storage.folder import ModelFolder, is_fp32_graph
from onnx_fp16.storage.shards import shelved_tensors
from onnx_fp16.storage.staging import copy_model
from onnx_fp16.storage.writer import require_room

FOUR_BITS, Q4F16 = "_q4", "_q4f16"
_LISTED = 8
_GRAPHS = PurePosixPath("onnx")
_MAIN_GRAPH = "onnx/model_fp16.onnx"
_SENTENCE_GRAPH = "onnx/model.onnx"


def graph_name(source: PurePosixPath, config: OptimizationConfig) -> str:
    """The place in the output folder of a graph that lay at `source` in its own."""
    if source.parent not in (PurePosixPath(), _GRAPHS):
        # One part of a pipeline, such as `unet/model.onnx`, is found by its folder and plain name.
        return str(source)
    stem = source.stem.removesuffix(FOUR_BITS)
    if stem != source.stem:
        config = replace(config, weights_precision="int4", half_type="float16", target="cuda")
    return str(_GRAPHS / f"{stem}{_suffix(config)}.onnx")


def possible_names(name: str) -> list[str]:
    """Where a graph that the default settings put at `name` lies under any settings, the likeliest first."""
    path = PurePosixPath(name)
    if path.parent != _GRAPHS:
        return [name]
    suffixes = [*(f"_{label}" for label in HALF_LABELS.values()), Q4F16, ""]
    suffixes = [] if path.stem.endswith(Q4F16) else suffixes
    alike = [path.with_stem(_plain(path.stem) + suffix) for suffix in suffixes]
    return [name, *map(str, alike), *(each.name for each in alike)]


def write_companions(folder: ModelFolder, staging: Path, graphs: Sequence[str], config: OptimizationConfig) -> None:
    """Put beside the converted `graphs` all that their users' libraries read."""
    for file in companions(folder):
        (staging / file).parent.mkdir(parents=True, exist_ok=True)
        try:
            # Byte for byte: saved again by a newer library, they crash an older one.
            shutil.copyfile(folder.path / file, staging / file)
        except OSError as error:
            raise InputError(f"{folder.path / file} could not be copied: {error.strerror}.") from error
    if folder.is_pipeline:
        _finish_pipeline(folder, staging)
    if _needs_sentence_copy(folder, graphs):
        copy_model(staging / _MAIN_GRAPH, staging / _SENTENCE_GRAPH)
    if config.half_type == "float16" and (settings := folder.read_json("config.json")):  # Browsers have no bfloat16.
        own = settings.get("transformers.js_config")
        external = {Path(graph).name: True for graph in graphs if (staging / f"{graph}_data").exists()}
        written = {
            "dtype": _dtype(graphs, config),
            "kv_cache_dtype": "float16" if config.fp16 else "float32",
            "use_external_data_format": external or False,
        }
        own = own if isinstance(own, dict) else {}
        if isinstance(devices := own.get("device_config"), dict):  # Its entries would overrule these.
            for name, entries in devices.items():
                if isinstance(entries, dict):
                    devices[name] = {key: value for key, value in entries.items() if key not in written}
        settings["transformers.js_config"] = own | written
        (staging / "config.json").write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


def _finish_pipeline(folder: ModelFolder, staging: Path) -> None:
    """optimum keeps each half of the VAE in a folder of its own. No safety checker was exported."""
    for half in ("vae_decoder", "vae_encoder"):
        if (staging / half).is_dir() and (staging / "vae" / "config.json").is_file():
            shutil.copyfile(staging / "vae" / "config.json", staging / half / "config.json")
    index = folder.read_json("model_index.json") | {name: [None, None] for name in folder.unused_components}
    (staging / "model_index.json").write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def note_on_what_is_left_behind(folder: ModelFolder) -> list[str]:
    names = [file.as_posix() for file in left_behind(folder)]
    more = f", and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    listed = ", ".join(names[:_LISTED]) + more
    return [f"Left behind, since no library reads them to load the model: {listed}."] if names else []


def expected_graphs(folder: ModelFolder, config: OptimizationConfig) -> list[str]:
    """The names that the folder's graphs may get, as far as that is known before any export."""
    if folder.is_pipeline:
        sources = [f"{part}/model.onnx" for part in (*folder.components, "vae_decoder", "vae_encoder")]
    elif folder.has_checkpoint:
        stems = ("model", "encoder_model", "decoder_model_merged", "vision_encoder", "embed_tokens")
        sources = [f"{stem}.onnx" for stem in stems]
    else:
        sources = [path.relative_to(folder.path).as_posix() for path in folder.all_graphs() if is_fp32_graph(path.name)]
    return [graph_name(PurePosixPath(source), config) for source in sources]


def refuse_leftovers(out: Path, folder: ModelFolder, graphs: Sequence[str]) -> None:
    """optimum takes a file with the plain name, wherever it lies, before one with a suffix."""
    plain = {f"{_plain(Path(graph).stem)}.onnx" for graph in graphs}
    written = {*graphs, _SENTENCE_GRAPH} if _needs_sentence_copy(folder, graphs) else graphs
    for path in sorted(out.rglob("*.onnx")):
        relative = path.relative_to(out).as_posix()
        if path.name in plain and relative not in written and not relative.startswith("."):
            raise InputError(
                f"{path} is left from before, and optimum would load it instead of the new graph. "
                "Move it away, or choose another folder."
            )


def refuse_too_small_a_disk(out: Path, folder: ModelFolder, config: OptimizationConfig) -> None:
    """The writer would find that out too, but only after the export and the fp32 model's runs."""
    is_plain = folder.has_checkpoint and not folder.is_pipeline and config.weights_precision != "int4"
    try:
        shapes = [each.shape for each in shelved_tensors(folder.weight_files() if is_plain else ()).values()]
    except Exception:  # The export says what is wrong with a file, or that a library is missing.
        return
    require_room(out, sum(map(math.prod, shapes)) * (2 if _suffix(config) else 4), out.name)


def _dtype(graphs: Sequence[str], config: OptimizationConfig) -> str:
    """transformers.js's name for what it is to load, unless it is told otherwise."""
    if all(Path(graph).stem.endswith(Q4F16) for graph in graphs):
        return Q4F16[1:]
    return _suffix(config)[1:] or "fp32"


def _needs_sentence_copy(folder: ModelFolder, graphs: Sequence[str]) -> bool:
    return bool(folder.modules) and _MAIN_GRAPH in graphs


def _suffix(config: OptimizationConfig) -> str:
    if config.weights_precision == "int4":
        return Q4F16 if config.fp16 else FOUR_BITS
    is_half = config.fp16 or config.weights_precision == config.half_type
    return f"_{HALF_LABELS[config.half_type]}" if is_half else ""


def _plain(stem: str) -> str:
    return re.sub(f"_({'|'.join(HALF_LABELS.values())}|q4f16)$", "", stem)
