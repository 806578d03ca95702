"""The depth of each place in an image."""

from onnx_fp16.export.recipes.one_pass import one_pass
from onnx_fp16.export.tasks import Task

TASK = Task(
    name="depth-estimation",
    auto_class="AutoModelForDepthEstimation",
    architectures=("MODEL_FOR_DEPTH_ESTIMATION_MAPPING_NAMES",),
    export=one_pass("predicted_depth"),
)
