"""Text to text through an encoder and a decoder, as T5 and BART do."""

from onnx_fp16.export.recipes.encoder_decoder import export_encoder_decoder
from onnx_fp16.export.tasks import Task

TASK = Task(
    name="text2text-generation",
    aliases=("seq2seq-lm", "translation", "summarization"),
    auto_class="AutoModelForSeq2SeqLM",
    architectures=("MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES",),
    export=export_encoder_decoder,
    encoder_decoder=True,
)
