"""Boxes in an image, with scores for their classes."""

from onnx_fp16.export.recipes.one_pass import one_pass
from onnx_fp16.export.tasks import Task

TASK = Task(
    name="object-detection",
    auto_class="AutoModelForObjectDetection",
    architectures=("MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES",),
    export=one_pass("logits", "pred_boxes"),
)
