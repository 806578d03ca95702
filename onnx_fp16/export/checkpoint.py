"""A transformers checkpoint, loaded for export."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.utils import parametrize
from transformers.models.auto.auto_factory import _get_model_class

from onnx_fp16.errors import InputError
from onnx_fp16.export.absent_weights import load_without_weights, own
from onnx_fp16.export.experts import export_all_experts
from onnx_fp16.export.tracing import Computation
from onnx_fp16.libraries import explained, quietly
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples.builtin import MAIN_INPUTS, builtin_batches
from onnx_fp16.samples.graph_file import describe
from onnx_fp16.samples.preprocessing import Preprocessor
from onnx_fp16.storage.folder import ModelFolder
from onnx_fp16.storage.shards import shelved_tensors

# Eager attention is plain matrix products and a softmax, which can be simulated, repaired and fused.
MODEL_OPTIONS: dict[str, Any] = {
    "dtype": torch.float32,
    "attn_implementation": "eager",
    "use_safetensors": True,
}

# In optimum's order. Its audio models take no mask, and it could not run a graph that does.
_INPUTS = {"input_ids": ("input_ids", "attention_mask", "token_type_ids")}


@dataclass
class Checkpoint:
    folder: ModelFolder
    preprocessor: Preprocessor
    trust_remote_code: bool
    _missing_weights: list[str] = field(default_factory=list)

    @cached_property
    def config(self) -> Any:
        if not self.folder.config:
            raise InputError(f"{self.folder.name} has no config.json, which says what model it is.")
        with explained(f"The config.json of {self.folder.name} could not be loaded"), quietly():
            config = transformers.AutoConfig.from_pretrained(
                self.folder.backbone, trust_remote_code=self.trust_remote_code
            )
        if getattr(config, "quantization_config", None):
            raise InputError(f"{self.folder.name} is quantised. Export the model that it was made from.")
        # timm may save the number of classes among the model's arguments, and transformers passes it a second time.
        (getattr(config, "model_args", None) or {}).pop("num_classes", None)
        return config

    def load(self, auto_class: str) -> Any:
        """The model in fp32, as `auto_class` builds it."""
        config = self.config
        with explained(f"{self.folder.name} could not be loaded by {auto_class}"), quietly():
            model, loading = self._from_pretrained(getattr(transformers, auto_class), config)
        # transformers fills missing weights at random. Many are never read: NaN shows which kind they are.
        self._missing_weights = sorted(loading["missing_keys"])
        for name, weight in model.named_parameters():
            if name in self._missing_weights:
                weight.data.fill_(torch.nan)
        # Weight normalisation would otherwise be computed anew, in fp16, on every run.
        for module in list(model.modules()):
            for name in list(getattr(module, "parametrizations", ())):
                for weight in module.parametrizations[name].parameters():
                    own(weight)
                parametrize.remove_parametrizations(module, name)
        export_all_experts(model)
        return model.eval()

    def _from_pretrained(self, kind: Any, config: Any) -> tuple[Any, Any]:
        """Only transformers' own classes are known to take the weights as a state dict."""
        options = MODEL_OPTIONS | {"output_loading_info": True}
        is_foreign = (self.trust_remote_code and getattr(config, "auto_map", None)) or "timm" in config.model_type
        by_config = getattr(kind, "_model_mapping", None)
        if is_foreign or (by_config is not None and type(config) not in by_config):
            return kind.from_pretrained(
                self.folder.backbone, config=config, trust_remote_code=self.trust_remote_code, **options
            )
        if by_config is not None:
            kind = _get_model_class(config, by_config)
        if kind.config_class is config.sub_configs.get("text_config"):
            config = config.get_text_config()
        return load_without_weights(
            shelved_tensors(self.folder.weight_files()),
            lambda weights: kind.from_pretrained(None, config=config, state_dict=weights, **options),
        )

    def try_out(self, computation: Computation, feed: Feed) -> Feed:
        """Torch's outputs for `feed`, once it is clear that they rest on no missing weight."""
        with explained(f"{self.folder.name} does not run on inputs {describe(feed)}"):
            outputs = computation.run(feed)
        if self._missing_weights and any(np.isnan(value).any() for value in outputs.values()):
            raise InputError(
                f"{self.folder.name} lacks weights that this task needs "
                f"({', '.join(self._missing_weights[:4])}). Was it trained for this --task?"
            )
        return outputs

    def batches(self, model: Any, *, generates: bool = False) -> list[Feed]:
        """The built-in samples for the model's main input."""
        return self._picked(model, builtin_batches(self.preprocessor, [self._main_input(model)], generates=generates))

    def ever_fuller_batches(self, model: Any) -> Iterator[list[Feed]]:
        """The built-in samples for the main input, then for every kind that the model takes, then with all else."""
        mains = [self._main_input(model)]
        yield self.batches(model)
        mains += [name for name in MAIN_INPUTS if takes(model, name) and name not in mains]
        batches = builtin_batches(self.preprocessor, sorted(mains, key=lambda name: name != "input_ids"))
        if len(mains) > 1:
            yield self._picked(model, batches)
        yield [{name: values for name, values in batch.items() if takes(model, name)} for batch in batches]

    def _main_input(self, model: Any) -> str:
        main = model.main_input_name
        if main in MAIN_INPUTS and takes(model, main):
            return main
        # A model that states no main input of its own inherits that of text models.
        found = next((name for name in MAIN_INPUTS if takes(model, name)), main)
        if found not in MAIN_INPUTS:
            raise InputError(f"{self.folder.name} takes {main}; only text, image and audio models export.")
        return found

    def _picked(self, model: Any, batches: list[Feed]) -> list[Feed]:
        """Only the inputs that optimum and transformers.js would feed to such a model."""
        mains = [name for name in batches[0] if name in MAIN_INPUTS]
        names = [name for main in mains for name in _INPUTS.get(main, (main,)) if name in batches[0]]
        unwanted = set()
        if not takes(model, "token_type_ids") or getattr(model.config, "type_vocab_size", 0) < 2:
            unwanted.add("token_type_ids")
        if len(mains) > 1 and not self.preprocessor.masks_text:  # SigLIP is trained to read its padding.
            unwanted.add("attention_mask")
        return [{name: batch[name] for name in names if name not in unwanted} for batch in batches]


def takes(model: Any, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters
