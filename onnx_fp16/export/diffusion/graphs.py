"""Exports each part of a pipeline, with samples that were recorded in real denoising runs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.errors import InputError
from onnx_fp16.export.diffusion.drawing import STEPS, Pipeline, prompts_from
from onnx_fp16.export.diffusion.parts import Arguments, Part
from onnx_fp16.export.saving import errors_against_torch, save_graph
from onnx_fp16.export.sizes import LATENTS, PIXELS, example_and_axes, trace_with_free_picture
from onnx_fp16.export.tracing import Exported
from onnx_fp16.progress import advance
from onnx_fp16.runtime.feeds import Feed, spread
from onnx_fp16.samples.for_folder import FolderSamples
from onnx_fp16.samples.given import GivenForFolder
from onnx_fp16.samples.graph_file import GraphFile, describe
from onnx_fp16.samples.lazy_feeds import with_origin_of
from onnx_fp16.storage.folder import ModelFolder

_SAMPLES_OF_A_PART = 6


def export_pipeline(
    folder: ModelFolder, config: OptimizationConfig, given: GivenForFolder | None, target: Path
) -> tuple[dict[Path, float | None], FolderSamples]:
    """Write `PART/model.onnx` into `target`, and give each file's error against torch and its samples."""
    folder.refuse_pickles()
    prompts = prompts_from(given)
    calls = _recorded_calls(Pipeline(folder, config.trust_remote_code), prompts)
    exported, feeds = {}, {}
    for part, made in calls.items():
        advance(f"export {part.name}")
        path = target / part.name / "model.onnx"
        steps = [part.feed(arguments) for arguments in made]  # From the first and noisiest to the last.
        feeds[path] = spread([feed for feed in steps if feed.keys() == steps[0].keys()], _SAMPLES_OF_A_PART)
        exported[path] = _trace(part, made[0], feeds[path])
        save_graph(exported[path], path, config.opset)
    if not config.verify:
        return dict.fromkeys(exported), FolderSamples()
    note = f"The samples come from denoising {len(prompts)} prompts in {STEPS} steps; --samples takes your own prompts."
    samples = FolderSamples(dict(feeds), note)
    errors = errors_against_torch(exported, map(GraphFile, exported), samples)
    _add_given_feeds(given.feeds if given else [], feeds)
    return errors, samples


def _recorded_calls(pipeline: Pipeline, prompts: Sequence[str]) -> dict[Part, list[Arguments]]:
    calls: dict[Part, list[Arguments]] = defaultdict(list)
    listeners: Any = {part: lambda given, _, part=part: calls[part].append(given) for part in pipeline.parts}
    pictures = []
    for seed, prompt in enumerate(prompts):
        advance("denoise", seed, len(prompts))
        pictures.append(pipeline.draw(prompt, seed, listeners))
    # Drawing from a prompt never encodes, but those who start from a picture need that graph too.
    for part in pipeline.parts:
        if part.name == "vae_encoder" and part not in calls:
            calls[part] = [{"x": torch.from_numpy(picture).permute(2, 0, 1)[None] * 2 - 1} for picture in pictures]
    return calls


def _trace(part: Part, arguments: Arguments, feeds: list[Feed]) -> Exported:
    computation = part.computation(arguments)
    example, axes = example_and_axes(computation, feeds)
    sizes = PIXELS if part.name == "vae_encoder" else LATENTS
    return trace_with_free_picture(computation, example, axes, next(iter(example)), sizes)


def _add_given_feeds(given: Iterable[Feed], feeds: dict[Path, list[Feed]]) -> None:
    graphs = [GraphFile(path) for path in feeds]
    for feed in given:
        fitting = [graph for graph in graphs if set(graph.inputs) == set(feed)]
        if not fitting:
            taken = "; ".join(f"{graph.path.parent.name} takes {', '.join(graph.inputs)}" for graph in graphs)
            raise InputError(f"A sample with {describe(feed)} fits no graph: {taken}.")
        for graph in fitting:
            feeds[graph.path].append(with_origin_of(feed, graph.feed(feed)))
