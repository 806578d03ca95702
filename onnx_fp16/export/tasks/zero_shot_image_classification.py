"""Two towers that score texts against images, as CLIP and SigLIP do."""

from onnx_fp16.export.recipes.one_pass import one_pass
from onnx_fp16.export.tasks import Task

TASK = Task(
    name="zero-shot-image-classification",
    auto_class="AutoModelForZeroShotImageClassification",
    architectures=("MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES",),
    export=one_pass("logits_per_image", "logits_per_text", "text_embeds", "image_embeds"),
)
