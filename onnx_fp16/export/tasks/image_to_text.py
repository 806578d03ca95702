"""An image to text through an encoder and a decoder, as TrOCR does."""

from onnx_fp16.errors import InputError
from onnx_fp16.export.checkpoint import Checkpoint
from onnx_fp16.export.recipes.encoder_decoder import export_encoder_decoder
from onnx_fp16.export.tasks import Task
from onnx_fp16.export.tracing import Exported


def _export(checkpoint: Checkpoint, auto_class: str) -> dict[str, Exported]:
    if not checkpoint.config.is_encoder_decoder:
        raise InputError(
            f"{checkpoint.folder.name} mixes images into the prompt of a language model. "
            "Such a model cannot be exported; only an image encoder with a decoder of its own can."
        )
    return export_encoder_decoder(checkpoint, auto_class)


TASK = Task(
    name="image-to-text",
    aliases=("vision2seq-lm",),
    auto_class="AutoModelForImageTextToText",
    architectures=("MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES",),
    export=_export,
    encoder_decoder=True,
)
