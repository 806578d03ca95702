"""A model that runs once on its inputs: classifiers, taggers, detectors, encoders and two-tower models."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from onnx_fp16.errors import InputError
from onnx_fp16.export.axes import Axes, varying_axes
from onnx_fp16.export.checkpoint import Checkpoint, takes
from onnx_fp16.export.sizes import runs, trace_with_free_picture
from onnx_fp16.export.tracing import Computation, Exported, Tensors, two_rows
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples.builtin import MAIN_INPUTS

_INNER_VALUES = re.compile(r"hidden_state|attention|feature_map|intermediate|auxiliary|^enc_|^init_|^loss")
_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def one_pass(*outputs: str) -> Callable[[Checkpoint, str], dict[str, Exported]]:
    """The export of a model whose result usually has the fields `outputs`."""

    def export(checkpoint: Checkpoint, auto_class: str) -> dict[str, Exported]:
        model = checkpoint.load(auto_class)
        computation = fields_of(model, outputs)
        return {"model": trace_once(checkpoint, computation, fitting_batches(checkpoint, model, computation))}

    return export


def fields_of(model: Any, outputs: tuple[str, ...]) -> Computation:
    """Those of `outputs` that the model returns. If it returns none of them, all its answers."""
    options = {"use_cache": False} if takes(model, "use_cache") else {}

    def compute(feed: Tensors) -> Tensors:
        result = model(**feed, **options, return_dict=True)
        tensors = {name: value for name, value in result.items() if isinstance(value, torch.Tensor)}
        names = [name for name in outputs if name in tensors]
        names = names or [name for name in tensors if not _INNER_VALUES.search(name)] or list(tensors)
        if not names:
            raise InputError(f"{type(model).__name__} returns no tensor, so there is nothing to export.")
        return {name: tensors[name] for name in names}

    return Computation(model, compute)


def fitting_batches(checkpoint: Checkpoint, model: Any, computation: Computation) -> list[Feed]:
    """The built-in samples, with the fewest inputs that the model runs on.

    If it runs on none of them, the fullest, on which it then fails with the most telling error.
    """
    for batches in checkpoint.ever_fuller_batches(model):
        if runs(computation, example_from(batches)):
            break
    return batches


def trace_once(checkpoint: Checkpoint, computation: Computation, batches: list[Feed]) -> Exported:
    example, axes = example_from(batches), varying_axes(batches)
    checkpoint.try_out(computation, example)
    if _has_two_towers(computation, example):
        exported = trace_with_free_picture(computation, _with_texts(example, 3), _tower_axes(axes), "pixel_values")
        return replace(exported, other_feeds=[*exported.other_feeds, _with_texts(example, 1)])
    return trace_with_free_picture(computation, example, axes, "pixel_values")


def _has_two_towers(computation: Computation, example: Feed) -> bool:
    """Whether the model scores every text against every picture or sound, however many there are of each."""
    is_joint = "input_ids" in example and sum(name in example for name in MAIN_INPUTS) > 1
    return is_joint and runs(computation, _with_texts(example, 3))


def _with_texts(feed: Feed, count: int) -> Feed:
    return feed | {name: feed[name].take(range(count), axis=0, mode="wrap") for name in _TEXT_INPUTS if name in feed}


def _tower_axes(axes: Axes) -> Axes:
    """With optimum's names for the two batch sizes."""
    other = "image" if "pixel_values" in axes else "audio"
    return {
        name: {**named, 0: f"{'text' if name in _TEXT_INPUTS else other}_batch_size"} for name, named in axes.items()
    }


def example_from(batches: list[Feed]) -> Feed:
    """Two rows of unlike length, since models skip a mask that hides nothing."""
    return two_rows(next(batch for batch in batches if len(next(iter(batch.values()))) > 1))
