"""Speech to scores over characters for each frame, as wav2vec2 gives."""

from onnx_fp16.export.recipes.one_pass import one_pass
from onnx_fp16.export.tasks import Task

TASK = Task(
    name="ctc",
    aliases=("automatic-speech-recognition",),
    auto_class="AutoModelForCTC",
    architectures=("MODEL_FOR_CTC_MAPPING_NAMES",),
    export=one_pass("logits"),
)
