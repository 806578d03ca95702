"""Any other model that runs once: the class that its config.json names, with the answers that it returns."""

import transformers

from onnx_fp16.errors import InputError
from onnx_fp16.export.checkpoint import Checkpoint
from onnx_fp16.export.recipes.one_pass import one_pass
from onnx_fp16.export.tasks import ANY_CLASS, Task, named_class
from onnx_fp16.export.tracing import Exported


def _export(checkpoint: Checkpoint, auto_class: str) -> dict[str, Exported]:
    found = named_class(checkpoint.config)
    if found is None:
        raise InputError(f"{checkpoint.folder.name} names no class of transformers {transformers.__version__}.")
    return one_pass()(checkpoint, found.__name__)


TASK = Task(name=ANY_CLASS, auto_class="AutoModel", architectures=(), export=_export)
