"""Export tasks. Each module here that defines `TASK` is one, and needs no other registration."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from onnx_fp16.errors import InputError, suggestion
from onnx_fp16.export.checkpoint import Checkpoint
from onnx_fp16.export.tracing import Exported

ANY_CLASS = "one-pass"
"""The task of a model that no other task lists."""


@dataclass(frozen=True, kw_only=True)
class Task:
    name: str
    """What Hugging Face calls it."""
    aliases: tuple[str, ...] = ()
    auto_class: str
    """The transformers class that loads its models."""
    architectures: tuple[str, ...]
    """The tables in transformers' `modeling_auto` that list those models."""
    export: Callable[[Checkpoint, str], dict[str, Exported]]
    """Takes the checkpoint and `auto_class`, and gives graphs by the stem of their file names."""
    encoder_decoder: bool = False
    """Preferred for encoder-decoders, which transformers also lists as masked language models."""

    def lists(self, model_type: str) -> bool:
        return any(model_type in getattr(modeling_auto, table) for table in self.architectures)

    def fits(self, config: Any) -> bool:
        if self.name == ANY_CLASS:
            return False
        listed = [entry for table in self.architectures for entry in getattr(modeling_auto, table).values()]
        known = {name for entry in listed for name in ((entry,) if isinstance(entry, str) else entry)}
        own_code = (getattr(config, "auto_map", None) or {}).get(self.auto_class, "")
        return not {*known, own_code.rpartition(".")[2]}.isdisjoint(config.architectures or ())


@cache
def all_tasks() -> list[Task]:
    modules = (importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__))
    return [module.TASK for module in modules]


def named_class(config: Any) -> Any:
    """The model class of transformers that the checkpoint was saved from, if there is one."""
    found = getattr(transformers, config.architectures[0], None) if config.architectures else None
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None


def choose_task(checkpoint: Checkpoint, name: str | None) -> Task:
    """The task called `name`, or else the one that the checkpoint was saved for."""
    choices = f"The tasks are: {', '.join(sorted(task.name for task in all_tasks()))}."
    if name is None and checkpoint.folder.is_sentence_model:
        name = "feature-extraction"
    config = checkpoint.config
    if name is None:
        found = [task for task in all_tasks() if task.fits(config)]
        if not config.architectures:  # As in timm's checkpoints. A kind of model with one head leaves no doubt.
            heads = [t for t in all_tasks() if t.lists(config.model_type) and t.auto_class != "AutoModel"]
            found = heads if len(heads) == 1 else []
        if not found and (named := named_class(config)) and not named.can_generate():
            found = [task for task in all_tasks() if task.name == ANY_CLASS]
        if not found:
            what = f"is a {config.architectures[0]}" if config.architectures else "names no architecture"
            raise InputError(f"{checkpoint.folder.name} {what}, which gives no task. Pass --task. {choices}")
    else:
        # optimum's name for a task with a cache, which decoders always have here.
        wanted = name.lower().replace("_", "-").removesuffix("-with-past")
        found = [task for task in all_tasks() if wanted in (task.name, *task.aliases)]
        if not found:
            names = [known for task in all_tasks() for known in (task.name, *task.aliases)]
            raise InputError(f"There is no task {name!r}.{suggestion(name, names)} {choices}")
        found = [task for task in found if task.fits(config)] or found
    # A remote model often lists its head under AutoModel too; the head is what it was saved for.
    is_encoder_decoder = bool(getattr(config, "is_encoder_decoder", False))
    return min(found, key=lambda t: (t.encoder_decoder != is_encoder_decoder, t.auto_class == "AutoModel"))
