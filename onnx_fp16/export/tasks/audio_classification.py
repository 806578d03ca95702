"""Scores for a sound."""

from onnx_fp16.export.recipes.one_pass import one_pass
from onnx_fp16.export.tasks import Task

TASK = Task(
    name="audio-classification",
    auto_class="AutoModelForAudioClassification",
    architectures=("MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES",),
    export=one_pass("logits"),
)
