"""Where in a context the answer to a question starts and ends."""

from onnx_fp16.export.recipes.one_pass import one_pass
from onnx_fp16.export.tasks import Task

TASK = Task(
    name="question-answering",
    auto_class="AutoModelForQuestionAnswering",
    architectures=("MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES",),
    export=one_pass("start_logits", "end_logits"),
)
