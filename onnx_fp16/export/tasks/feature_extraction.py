"""The hidden states of a text, image or audio model, and a sentence model's embedding."""

from transformers import MODEL_FOR_TEXT_ENCODING_MAPPING

from onnx_fp16.export.checkpoint import Checkpoint
from onnx_fp16.export.recipes.one_pass import fields_of, fitting_batches, trace_once
from onnx_fp16.export.recipes.sentence import export_sentence_model
from onnx_fp16.export.tasks import Task
from onnx_fp16.export.tracing import Exported


def _export(checkpoint: Checkpoint, auto_class: str) -> dict[str, Exported]:
    if checkpoint.folder.is_sentence_model:
        return {"model": export_sentence_model(checkpoint)}
    # Of an encoder-decoder, or a checkpoint of its first half, the encoder alone gives features.
    is_text_encoder = type(checkpoint.config) in MODEL_FOR_TEXT_ENCODING_MAPPING
    model = checkpoint.load("AutoModelForTextEncoding" if is_text_encoder else auto_class)
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model
    computation = fields_of(encoder, ("last_hidden_state",))
    return {"model": trace_once(checkpoint, computation, fitting_batches(checkpoint, model, computation))}


TASK = Task(
    name="feature-extraction",
    aliases=("sentence-similarity", "image-feature-extraction"),
    auto_class="AutoModel",
    architectures=("MODEL_MAPPING_NAMES", "MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES"),
    export=_export,
)
