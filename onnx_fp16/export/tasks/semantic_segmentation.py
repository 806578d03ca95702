"""Scores for each place in an image."""

from onnx_fp16.export.recipes.one_pass import one_pass
from onnx_fp16.export.tasks import Task

TASK = Task(
    name="semantic-segmentation",
    aliases=("image-segmentation",),
    auto_class="AutoModelForSemanticSegmentation",
    architectures=("MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING_NAMES",),
    export=one_pass("logits"),
)
