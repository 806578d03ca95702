"""The next token of a text, with a key-value cache."""

from onnx_fp16.export.recipes.decoder import export_decoder
from onnx_fp16.export.tasks import Task

TASK = Task(
    name="text-generation",
    aliases=("causal-lm",),
    auto_class="AutoModelForCausalLM",
    architectures=("MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",),
    export=export_decoder,
)
