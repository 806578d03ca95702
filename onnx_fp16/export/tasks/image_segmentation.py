"""A mask and class scores for each object in an image."""

from onnx_fp16.export.recipes.one_pass import one_pass
from onnx_fp16.export.tasks import Task

TASK = Task(
    name="image-segmentation",
    auto_class="AutoModelForUniversalSegmentation",
    architectures=("MODEL_FOR_UNIVERSAL_SEGMENTATION_MAPPING_NAMES",),
    export=one_pass("logits", "pred_boxes", "pred_masks", "class_queries_logits", "masks_queries_logits"),
)
