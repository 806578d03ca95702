"""Scores over the vocabulary for each token of a masked text."""

from onnx_fp16.export.recipes.one_pass import one_pass
from onnx_fp16.export.tasks import Task

TASK = Task(
    name="fill-mask",
    aliases=("masked-lm",),
    auto_class="AutoModelForMaskedLM",
    architectures=("MODEL_FOR_MASKED_LM_MAPPING_NAMES",),
    export=one_pass("logits"),
)
