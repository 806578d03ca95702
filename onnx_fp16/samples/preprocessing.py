"""Text, images and audio to a model's inputs, as its own tokenizer or preprocessor makes them.

Needs transformers, but not torch.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from onnx_fp16.errors import InputError
from onnx_fp16.libraries import explained, quietly, require
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples.readers.audio import read_audio
from onnx_fp16.samples.readers.images import read_image
from onnx_fp16.samples.readers.texts import Text
from onnx_fp16.storage.folder import ModelFolder

if TYPE_CHECKING:
    from PIL.Image import Image

Modality = Literal["text", "image", "audio"]

_TOKENIZER_FILES = ("tokenizer*.json", "vocab.*", "*.model")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_USUAL_MAX_TOKENS = 512
_NO_LIMIT = 10**8  # A tokenizer without a limit reports 1e30.


class Preprocessor:
    """The tokenizer, image processor and feature extractor of a model folder, loaded on first use.

    Each method returns one batch, with all that the preprocessor gives: pick the graph's inputs from it.
    """

    def __init__(self, folder: str | Path | ModelFolder, *, trust_remote_code: bool = False) -> None:
        self.folder = folder if isinstance(folder, ModelFolder) else ModelFolder(Path(folder), str(folder))
        self._trust_remote_code = trust_remote_code

    def has_files(self, modality: Modality) -> bool:
        """Whether the folder holds a preprocessor for `modality` at all."""
        if modality == "image" and "pretrained_cfg" in self.folder.config:  # Where timm describes it.
            return True
        patterns = _TOKENIZER_FILES if modality == "text" else _PROCESSOR_FILES
        return any(any(self.folder.backbone.glob(pattern)) for pattern in patterns)

    def texts(self, texts: Sequence[Text], *, padding_side: Literal["left", "right"] | None = None) -> Feed:
        """Tokens, cut to the model's limit and padded to the longest row."""
        rows: list[Any] = list(texts)
        if self._sentence_config.get("do_lower_case"):
            rows = [row.lower() if isinstance(row, str) else tuple(map(str.lower, row)) for row in rows]
        tokenizer, limit = self.tokenizer, self.max_tokens
        with explained(f"The tokenizer of {self.folder.name} failed"), quietly():
            batch = tokenizer(
                rows,
                padding=True,
                padding_side=padding_side,
                truncation=True,
                max_length=limit,
                return_attention_mask=True,
                return_tensors="np",
            )
        return _as_feed(batch)

    def images(self, images: Sequence[Path | Image]) -> Feed:
        """Pixel values of image files or of Pillow images."""
        processor = self.image_processor
        opened = [read_image(image) if isinstance(image, Path) else image for image in images]
        with explained(f"The image processor of {self.folder.name} failed"), quietly():
            return _as_feed(processor(opened))

    def conversation(self, image: Path | Image, prompt: str) -> Feed:
        """Tokens and pixels. A picture is not cut into tiles, since a vision encoder treats every tile alike."""
        processor, opened = self._processor, read_image(image) if isinstance(image, Path) else image
        with explained(f"The processor of {self.folder.name} failed"), quietly():
            text = f"{processor.image_token}\n{prompt}"
            if processor.chat_template:
                content = [{"type": "image"}, {"type": "text", "text": prompt}]
                text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
            options = {"do_image_splitting": False} if hasattr(processor.image_processor, "do_image_splitting") else {}
            feed = _as_feed(processor(text=[text], images=[[opened]], **options))
        return {
            name: values.astype(bool) if name == "pixel_attention_mask" else values for name, values in feed.items()
        }

    def audio(self, clips: Sequence[Path | np.ndarray]) -> Feed:
        """Features of sound files, or of mono waveforms at `sampling_rate`, padded to one length."""
        extractor, rate = self._feature_extractor, self.sampling_rate
        waves = [read_audio(clip, rate) if isinstance(clip, Path) else clip for clip in clips]
        # An extractor with a window, such as Whisper's 30 seconds, pads to it unless told otherwise.
        padding = {} if self.audio_window else {"padding": True}
        with explained(f"The feature extractor of {self.folder.name} failed"), quietly():
            return _as_feed(extractor(waves, sampling_rate=rate, return_tensors="np", **padding))

    @property
    def audio_window(self) -> int | None:
        """How many samples of a sound the model hears, if it cuts longer ones."""
        return getattr(self._feature_extractor, "n_samples", None)

    @property
    def masks_text(self) -> bool:
        """Whether the tokenizer gives an attention mask when it is not asked for one."""
        return not self.has_files("text") or "attention_mask" in self.tokenizer.model_input_names

    @cached_property
    def model_config(self) -> dict[str, Any]:
        """The model's config, with the defaults that config.json leaves out."""
        return dict(self._load("AutoConfig", "config").to_dict())

    @property
    def sampling_rate(self) -> int:
        return int(self._feature_extractor.sampling_rate)

    @cached_property
    def max_tokens(self) -> int:
        config = self.folder.config.get("text_config") or self.folder.config
        stated = [self._sentence_config.get("max_seq_length") or self.tokenizer.model_max_length]
        positions = config.get("max_position_embeddings") or config.get("n_positions")
        if positions and positions > 0:
            # RoBERTa's family spends two positions on an offset, which only its tokenizer's limit tells.
            stated.append(positions if stated[0] <= positions else positions - 2)
        return min((limit for limit in stated if limit < _NO_LIMIT), default=_USUAL_MAX_TOKENS)

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = self._load("AutoTokenizer", "tokenizer")
        # Given no files, transformers makes a tokenizer that knows only its special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise InputError(f"{self.folder.name} has no tokenizer files. Save the tokenizer beside the model.")
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
        return tokenizer

    @cached_property
    def _sentence_config(self) -> dict[str, Any]:
        return self.folder.read_json("sentence_bert_config.json")

    @cached_property
    def image_processor(self) -> Any:
        return self._load("AutoImageProcessor", "image processor")

    @cached_property
    def _feature_extractor(self) -> Any:
        return self._load("AutoFeatureExtractor", "audio feature extractor")

    @cached_property
    def _processor(self) -> Any:
        return self._load("AutoProcessor", "processor")

    def _load(self, auto_class: str, what: str) -> Any:
        require(f"Using a model's {what}", "transformers")
        self.folder.note_as_read()
        with explained(f"The {what} of {self.folder.name} could not be loaded"), quietly():
            import transformers

            return getattr(transformers, auto_class).from_pretrained(
                self.folder.backbone, trust_remote_code=self._trust_remote_code
            )


def _as_feed(batch: Mapping[str, Any]) -> Feed:
    arrays = {name: np.asarray(value) for name, value in batch.items()}
    return {name: a.astype(np.float32 if a.dtype.kind == "f" else np.int64) for name, a in arrays.items()}
