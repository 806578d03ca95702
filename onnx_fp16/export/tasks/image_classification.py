"""Scores for an image."""

from onnx_fp16.export.recipes.one_pass import one_pass
from onnx_fp16.export.tasks import Task

TASK = Task(
    name="image-classification",
    auto_class="AutoModelForImageClassification",
    architectures=("MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES",),
    export=one_pass("logits"),
)
