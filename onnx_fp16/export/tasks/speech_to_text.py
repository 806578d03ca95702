"""Speech to text through an encoder and a decoder, as Whisper does."""

from onnx_fp16.export.recipes.encoder_decoder import export_encoder_decoder
from onnx_fp16.export.tasks import Task

TASK = Task(
    name="automatic-speech-recognition",
    aliases=("speech2seq-lm",),
    auto_class="AutoModelForSpeechSeq2Seq",
    architectures=("MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES",),
    export=export_encoder_decoder,
    encoder_decoder=True,
)
