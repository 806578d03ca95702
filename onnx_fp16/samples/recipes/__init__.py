"""How the user's images, sounds, texts and tables become the inputs of one graph.

`--preprocess` names the recipe. Without it, the graph's metadata or the files beside it must say, since a mean or a
scale that is guessed would give a verdict on inputs that the model never sees.
"""

from __future__ import annotations

import runpy
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from onnx_fp16 import files
from onnx_fp16.config import NAMED_RECIPES, OptimizationConfig, names_code
from onnx_fp16.errors import InputError
from onnx_fp16.graph.flow import Flow
from onnx_fp16.interface import Interface
from onnx_fp16.interface.roles import Input, Role
from onnx_fp16.libraries import explained
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples.preprocessing import Modality, Preprocessor
from onnx_fp16.samples.readers.images import read_image
from onnx_fp16.samples.readers.texts import Text
from onnx_fp16.samples.recipes import pictures, sounds, tokens
from onnx_fp16.samples.recipes.ultralytics import Ultralytics
from onnx_fp16.storage.fetch import folders_beside, small_files_of
from onnx_fp16.storage.folder import ModelFolder
from onnx_fp16.storage.reader import Loaded

_OWN_FUNCTION = "FILE.py:NAME, a function from a file's path to a dict of inputs"
_ELSEWHERE = f"a folder or a Hugging Face id that has its {{}}, or {_OWN_FUNCTION}"


class Recipes:
    def __init__(
        self,
        interface: Callable[[], Interface],
        config: OptimizationConfig,
        metadata: Mapping[str, str] | None = None,
        folders: Callable[[], Sequence[ModelFolder]] = tuple,
    ) -> None:
        """`metadata` is the graph's, and `folders` gives those that may hold its tokenizer or preprocessor.

        Plain feeds need neither those nor the interface, so both are asked for only when a file needs them.
        """
        self._interface, self._config, self._folders = interface, config, folders
        self.ultralytics = Ultralytics.of(metadata or {})
        self.unless_confirmed: InputError | None = None
        """To be raised unless the model tells the labelled images apart."""
        self._notes: dict[str, None] = {}
        self._preprocessors: dict[Modality, Preprocessor | None] = {}

    @classmethod
    def of_file(cls, file: Loaded, flow: Callable[[], Flow], config: OptimizationConfig) -> Recipes:
        return cls(
            lambda: Interface(flow(), config.input_roles), config, metadata_of(file), partial(folders_beside, file)
        )

    @cached_property
    def interface(self) -> Interface:
        return self._interface()

    @property
    def notes(self) -> list[str]:
        """Which recipes have been used."""
        return list(self._notes)

    @cached_property
    def function(self) -> Callable[[Path], Feed] | None:
        """The user's own, which takes a file of any kind."""
        function = users_function(self._config)
        if function:
            self._notes["The sample files were prepared by your own function."] = None
        return function

    def preprocessor(self, modality: Modality) -> Preprocessor | None:
        if modality not in self._preprocessors:
            how = self._config.preprocess
            is_named = isinstance(how, str) and how not in NAMED_RECIPES and not names_code(how)
            folders = [small_files_of(str(how))] if is_named else self._folders()
            found = (Preprocessor(folder, trust_remote_code=self._config.trust_remote_code) for folder in folders)
            self._preprocessors[modality] = next((each for each in found if each.has_files(modality)), None)
            if is_named and not self._preprocessors[modality]:
                raise InputError(f"--preprocess: {how} has no tokenizer or preprocessor for {modality}.")
        return self._preprocessors[modality]

    @property
    def image_input(self) -> Input | None:
        spec = self.interface.tensors.get("pixel_values", self.interface.main)
        return spec if spec and (len(spec.shape) == 4 or pictures.is_one_picture(spec)) else None

    @property
    def sound_input(self) -> Input | None:
        heard = (spec for spec in self.interface.tensors.values() if spec.role is Role.AUDIO)
        return next(heard, self.interface.main)

    def image(self, path: Path, has_label: bool = False) -> tuple[Feed, pictures.Placement | None]:
        """A batch of one image. Also says where it lies in the input, if that is known.

        Where nothing names a recipe, an image that `has_label` is tried from 0 to 1. The labels must then confirm that.
        """
        if self.function:
            return self.function(path), None
        spec, how = self.image_input, self._config.preprocess
        if spec is None:
            raise InputError(f"{path} is an image, and the model has no input for one. Give .npz feeds.")
        recipe, reason = (str(how), "as --preprocess says") if how in NAMED_RECIPES else (None, "")
        if how is None and self.ultralytics:
            recipe, reason = self.ultralytics.recipe, "as Ultralytics' metadata in the graph says"
        if recipe is None and (preprocessor := self.preprocessor("image")):
            self._notes[f"Images were prepared by the image processor of {preprocessor.folder.name}."] = None
            values = preprocessor.images([path])
            others = {name: value for name, value in values.items() if name in self.interface.feedable}
            return others | {spec.name: pictures.laid_out(values["pixel_values"], spec)}, None
        if recipe is None and (spec.dtype == np.uint8 or spec.full_scale == 255):
            recipe, reason = "bytes", "since the graph takes them so"
        if recipe is None:
            refusal = InputError(
                f"Nothing says how {path} becomes the input {spec.name!r}. Give --preprocess with one of: imagenet "
                "(cropped, with ImageNet's mean and deviation), yolo (letterboxed, from 0 to 1), unit (resized, from "
                f"0 to 1), {_ELSEWHERE.format('preprocessor_config.json')}."
            )
            if not has_label:
                raise refusal
            self.unless_confirmed, recipe, reason = self.unless_confirmed or refusal, "unit", "which the labels confirm"
        size = self.ultralytics.size if self.ultralytics else None
        pixels, placement = pictures.prepared(read_image(path), recipe, spec, size)
        self._notes[f"Images were {pictures.description(recipe, spec, size)}, {reason}."] = None
        return {spec.name: pixels}, placement

    def sound(self, path: Path) -> list[Feed]:
        """One feed, or one for each window of a model that takes a fixed length."""
        spec, how = self.sound_input, self._config.preprocess
        if spec is None:
            raise InputError(f"{path} is a sound, and the model has no input for one. Give .npz feeds.")
        if how != "unit" and (preprocessor := self.preprocessor("audio")):
            self._notes[f"Sounds were prepared by the feature extractor of {preprocessor.folder.name}."] = None
            values = preprocessor.audio([path])
            if spec.name not in values:
                values[spec.name] = next(iter(values.values()))
            return [{name: value for name, value in values.items() if name in self.interface.feedable}]
        takes_integers = spec.dtype == np.int16 or (how is None and spec.full_scale == sounds.FULL_SCALE)
        if how != "unit" and not takes_integers:
            raise InputError(
                f"Nothing says how {path} becomes the input {spec.name!r}. Give --preprocess with one of: unit (its "
                f"waveform within ±1, at the file's own rate), {_ELSEWHERE.format('preprocessor_config.json')}."
            )
        scale = "as 16-bit numbers, since the graph takes them so" if takes_integers else "within ±1"
        self._notes[f"Sounds were fed in mono at each file's own rate, {scale}."] = None
        return sounds.feeds(path, self.interface, spec, takes_integers)

    def texts(self, texts: Sequence[Text]) -> Feed:
        """One batch. For a model with a fixed batch size, the last text fills it up."""
        texts = [*texts, *[texts[-1]] * ((self.interface.fixed_rows or 0) - len(texts))]
        if strings := tokens.as_strings(self.interface, texts):
            return strings
        preprocessor = self.preprocessor("text")
        if preprocessor is None:
            raise InputError(
                "Texts need a tokenizer, and the model has none beside it or one folder up. Give --preprocess with "
                f"{_ELSEWHERE.format('tokenizer')}. Or give .npz feeds."
            )
        self._notes[f"Texts were prepared by the tokenizer of {preprocessor.folder.name}."] = None
        return tokens.tokenised(self.interface, preprocessor, texts)

    def texts_in_a_batch(self, wanted: int) -> int:
        """Only one, if the model would read a shorter row's padding as text."""
        return self.interface.fixed_rows or (wanted if tokens.tells_padding(self.interface) else 1)


def metadata_of(file: Loaded) -> dict[str, str]:
    return {entry.key: entry.value for entry in file.model.metadata_props}


def users_function(config: OptimizationConfig) -> Callable[[Path], Feed] | None:
    how: Any = config.preprocess
    if isinstance(how, str) and names_code(how):
        source, _, name = how.rpartition(":")
        files.note_read(source)
        with explained(f"--preprocess: {source} could not be loaded"):
            how = runpy.run_path(source).get(name)
        if not callable(how):
            raise InputError(f"--preprocess: {source} has no function {name!r}.")
    if not callable(how):
        return None

    def prepare(path: Path) -> Feed:
        files.note_read(path)
        with explained(f"The function of --preprocess failed on {path}"):
            feed = how(path)
        if not isinstance(feed, Mapping):
            raise InputError(f"The function of --preprocess must return a dict of inputs, not {type(feed).__name__}.")
        return dict(feed)

    return prepare
