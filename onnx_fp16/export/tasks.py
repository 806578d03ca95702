"""The table of export tasks, and choosing the one for a checkpoint."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from onnx_fp16.errors import InputError, suggestion
from onnx_fp16.export.checkpoint import Checkpoint
from onnx_fp16.export.recipes.decoder import export_decoder
from onnx_fp16.export.recipes.encoder_decoder import export_encoder_decoder
from onnx_fp16.export.recipes.one_pass import fields_of, fitting_batches, one_pass, trace_once
from onnx_fp16.export.recipes.sentence import export_sentence_model
from onnx_fp16.export.recipes.vision_language import export_vision_language
from onnx_fp16.export.tracing import Exported


@dataclass(frozen=True)
class Task:
    name: str
    """What Hugging Face calls it."""
    auto_class: str
    """The transformers class that loads its models."""
    export: Callable[[Checkpoint, str], dict[str, Exported]]
    """Takes the checkpoint and `auto_class`, and gives graphs by the stem of their file names."""
    aliases: tuple[str, ...] = ()

    @property
    def is_for_encoder_decoders(self) -> bool:
        return self.export in (export_encoder_decoder, _export_image_to_text)

    @property
    def architectures(self) -> dict[str, list[str]]:
        """The names of the model classes that it exports, by model type."""
        found: dict[str, list[str]] = {}
        for table in _tables_of(self.auto_class) if self is not ANY_CLASS else ():
            for model_type, entry in getattr(modeling_auto, table).items():
                found.setdefault(model_type, []).extend([entry] if isinstance(entry, str) else entry)
        return found

    def fits(self, config: Any) -> bool:
        known = {name for names in self.architectures.values() for name in names}
        own_code = (getattr(config, "auto_map", None) or {}).get(self.auto_class, "").rpartition(".")[2]
        return self is not ANY_CLASS and not {*known, own_code}.isdisjoint(config.architectures or ())


def _tables_of(auto_class: str) -> list[str]:
    """The tables in `modeling_auto` that list the models of this class. Most have the class's name, in capitals."""
    if auto_class == "AutoModel":
        return ["MODEL_MAPPING_NAMES", "MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES"]
    if auto_class == "AutoModelForSeq2SeqLM":
        return ["MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES"]
    words = re.findall(r"[A-Z][a-z]+|[A-Z]+|\d+", auto_class.removeprefix("Auto"))
    return ["_".join([*words, "mapping", "names"]).upper()]


def _export_features(checkpoint: Checkpoint, auto_class: str) -> dict[str, Exported]:
    """The hidden states of a text, image or audio model, and a sentence model's embedding."""
    if checkpoint.folder.is_sentence_model:
        return {"model": export_sentence_model(checkpoint)}
    # Of an encoder-decoder, or a checkpoint of its first half, the encoder alone gives features.
    is_text_encoder = type(checkpoint.config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    model = checkpoint.load("AutoModelForTextEncoding" if is_text_encoder else auto_class)
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model
    computation = fields_of(encoder, ("last_hidden_state",))
    return {"model": trace_once(checkpoint, computation, fitting_batches(checkpoint, model, computation))}


def _export_image_to_text(checkpoint: Checkpoint, auto_class: str) -> dict[str, Exported]:
    if not checkpoint.config.is_encoder_decoder:
        return export_vision_language(checkpoint, auto_class)
    return export_encoder_decoder(checkpoint, auto_class)


def _export_named_class(checkpoint: Checkpoint, auto_class: str) -> dict[str, Exported]:
    """The class that config.json names, with the answers that it returns."""
    found = named_class(checkpoint.config)
    if found is None:
        raise InputError(f"{checkpoint.folder.name} names no class of transformers {transformers.__version__}.")
    return one_pass()(checkpoint, found.__name__)


ANY_CLASS = Task("one-pass", "AutoModel", _export_named_class)
"""The task of a model that runs once, and that no other task lists."""

_LOGITS = one_pass("logits")
_MASKS = one_pass("logits", "pred_boxes", "pred_masks", "class_queries_logits", "masks_queries_logits")
_TWO_TOWERS = one_pass("logits_per_image", "logits_per_text", "text_embeds", "image_embeds")

# Where two tasks fit a checkpoint equally well, the earlier is taken.
TASKS = (
    ANY_CLASS,
    Task("audio-classification", "AutoModelForAudioClassification", _LOGITS),
    Task("ctc", "AutoModelForCTC", _LOGITS, ("automatic-speech-recognition",)),
    Task("depth-estimation", "AutoModelForDepthEstimation", one_pass("predicted_depth")),
    Task("feature-extraction", "AutoModel", _export_features, ("sentence-similarity", "image-feature-extraction")),
    Task("fill-mask", "AutoModelForMaskedLM", _LOGITS, ("masked-lm",)),
    Task("image-classification", "AutoModelForImageClassification", _LOGITS),
    Task("image-segmentation", "AutoModelForUniversalSegmentation", _MASKS),
    Task(
        "image-to-text", "AutoModelForImageTextToText", _export_image_to_text, ("vision2seq-lm", "image-text-to-text")
    ),
    Task("object-detection", "AutoModelForObjectDetection", one_pass("logits", "pred_boxes")),
    Task("question-answering", "AutoModelForQuestionAnswering", one_pass("start_logits", "end_logits")),
    Task("semantic-segmentation", "AutoModelForSemanticSegmentation", _LOGITS, ("image-segmentation",)),
    Task("automatic-speech-recognition", "AutoModelForSpeechSeq2Seq", export_encoder_decoder, ("speech2seq-lm",)),
    Task(
        "text2text-generation",
        "AutoModelForSeq2SeqLM",
        export_encoder_decoder,
        ("seq2seq-lm", "translation", "summarization"),
    ),
    Task(
        "text-classification",
        "AutoModelForSequenceClassification",
        _LOGITS,
        ("sequence-classification", "zero-shot-classification", "text-ranking"),
    ),
    Task("text-generation", "AutoModelForCausalLM", export_decoder, ("causal-lm",)),
    Task("token-classification", "AutoModelForTokenClassification", _LOGITS, ("ner",)),
    Task("zero-shot-image-classification", "AutoModelForZeroShotImageClassification", _TWO_TOWERS),
)


def named_class(config: Any) -> Any:
    """The model class of transformers that the checkpoint was saved from, if there is one."""
    found = getattr(transformers, config.architectures[0], None) if config.architectures else None
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None


def choose_task(checkpoint: Checkpoint, name: str | None) -> Task:
    """The task called `name`, or else the one that the checkpoint was saved for."""
    choices = f"The tasks are: {', '.join(sorted(task.name for task in TASKS))}."
    if name is None and checkpoint.folder.is_sentence_model:
        name = "feature-extraction"
    config = checkpoint.config
    if name is None:
        found = [task for task in TASKS if task.fits(config)]
        if not config.architectures:  # As in timm's checkpoints. A kind of model with one head leaves no doubt.
            heads = [t for t in TASKS if config.model_type in t.architectures and t.auto_class != "AutoModel"]
            found = heads if len(heads) == 1 else []
        if not found and (named := named_class(config)) and not named.can_generate():
            found = [ANY_CLASS]
        if not found:
            what = f"is a {config.architectures[0]}" if config.architectures else "names no architecture"
            raise InputError(f"{checkpoint.folder.name} {what}, which gives no task. Pass --task. {choices}")
    else:
        # optimum's name for a task with a cache, which decoders always have here.
        wanted = name.lower().replace("_", "-").removesuffix("-with-past")
        found = [task for task in TASKS if wanted in (task.name, *task.aliases)]
        if not found:
            names = [known for task in TASKS for known in (task.name, *task.aliases)]
            raise InputError(f"There is no task {name!r}.{suggestion(name, names)} {choices}")
        found = [task for task in found if task.fits(config)] or found
    # transformers lists encoder-decoders as masked language models too. And a remote model often lists its head under
    # AutoModel too; the head is what it was saved for.
    is_encoder_decoder = bool(getattr(config, "is_encoder_decoder", False))
    return min(found, key=lambda t: (t.is_for_encoder_decoders != is_encoder_decoder, t.auto_class == "AutoModel"))
