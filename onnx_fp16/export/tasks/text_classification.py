"""Scores for a text or a pair of texts: classifiers and rerankers."""

from onnx_fp16.export.recipes.one_pass import one_pass
from onnx_fp16.export.tasks import Task

TASK = Task(
    name="text-classification",
    aliases=("sequence-classification", "zero-shot-classification", "text-ranking"),
    auto_class="AutoModelForSequenceClassification",
    architectures=("MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES",),
    export=one_pass("logits"),
)
