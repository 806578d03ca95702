"""Scores for each token, such as named entities."""

from onnx_fp16.export.recipes.one_pass import one_pass
from onnx_fp16.export.tasks import Task

TASK = Task(
    name="token-classification",
    aliases=("ner",),
    auto_class="AutoModelForTokenClassification",
    architectures=("MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES",),
    export=one_pass("logits"),
)
