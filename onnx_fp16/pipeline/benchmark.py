"""The stages of timing several models on the same feeds."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.errors import InputError, RunError, warn
from onnx_fp16.graph.canonical import canonicalise
from onnx_fp16.graph.flow import Flow
from onnx_fp16.interface import Interface
from onnx_fp16.interface.conform import conform
from onnx_fp16.interface.decoding import logits_of
from onnx_fp16.pipeline.workspace import Workspace, open_workspace
from onnx_fp16.precision.census import half_type_of
from onnx_fp16.report.latency import Benchmark
from onnx_fp16.runtime.backends import Backend, choose_backend
from onnx_fp16.runtime.feeds import Feed, Outputs, spread
from onnx_fp16.runtime.latency import can_bind, measure_latency
from onnx_fp16.samples.given import SampleSource, read_samples
from onnx_fp16.samples.on_disk import OnDisk
from onnx_fp16.samples.recipes import Recipes
from onnx_fp16.samples.scenario import Decoding
from onnx_fp16.samples.synthetic.search import Synthesiser
from onnx_fp16.storage.reader import Loaded, load
from onnx_fp16.verification.stepwise import DECODED_TOKENS

MOST_SAMPLES = 8
_SHOWN_INPUTS = 3
_PROVIDER_SETTINGS = {None: "auto", "cuda": "cuda", "cpu": "simulated"}


def benchmark_models(
    names: Sequence[str], config: OptimizationConfig, samples: SampleSource | None, provider: str | None
) -> Benchmark:
    """`provider` is `cuda`, `cpu`, or None for CUDA if it works. One model is loaded at a time."""
    if provider not in _PROVIDER_SETTINGS:
        raise InputError(f"--provider takes cuda or cpu here, not {provider!r}.")
    with open_workspace(replace(config, provider=_PROVIDER_SETTINGS[provider])) as workspace:
        backend = choose_backend(workspace.config, workspace.target, workspace.scratch)
        models = [load(name, workspace.scratch) for name in names]
        feeds, origin = _given(workspace, models[0], samples) if samples else _synthetic(workspace, models[0], backend)
        fitted = [_fitted(workspace, model, feeds) for model in models]  # Before anything is timed.
        latencies = []
        for model, own_feeds in zip(models, fitted, strict=True):
            with _naming(model):
                latencies.append(measure_latency(model, [feed.load for feed in own_feeds], backend, _decoding(model)))
        runtime = f"onnxruntime {backend.version} on {backend.device}"
        return Benchmark(runtime, origin, latencies, list(_notes(backend, models)))


def _decoding(model: Loaded) -> Callable[[Feed, Outputs], list[Feed]] | None:
    interface = Interface(Flow(canonicalise(model).model))

    def later_steps(feed: Feed, outputs: Outputs) -> list[Feed]:
        logits = logits_of(interface, interface.cache, feed, outputs)
        decoding = Decoding(interface.cache, (), interface, logits, 1 + DECODED_TOKENS)
        return decoding.forced(outputs).feeds(feed)[1:] if logits else []

    return later_steps if interface.cache else None


def _given(workspace: Workspace, model: Loaded, samples: SampleSource) -> tuple[list[OnDisk], str]:
    if workspace.config.shapes:
        warn("--shape has no effect, since samples are given.")
    with _naming(model):
        recipes = Recipes.of_file(model, lambda: Flow(canonicalise(model).model), workspace.config)
        feeds = [OnDisk(given.feed, workspace.scratch) for given in read_samples(samples, model.model, recipes)]
    which = (
        f"{MOST_SAMPLES} of the {len(feeds)} given, evenly spread"
        if len(feeds) > MOST_SAMPLES
        else f"{len(feeds)} given"
    )
    return spread(feeds, MOST_SAMPLES), ". ".join([which, *recipes.notes])


def _synthetic(workspace: Workspace, model: Loaded, backend: Backend) -> tuple[list[OnDisk], str]:
    flow = Flow(canonicalise(model).model)
    synthesiser = Synthesiser(flow, Interface(flow, workspace.config.input_roles), workspace.config.shapes)
    target = workspace.for_half_type(half_type_of(model.model)).target
    with _naming(model), replace(backend, target=target).open_reference(flow.model) as runner:
        feed = synthesiser.first(runner.run).feed
    shapes = [f"{name} {list(getattr(value, 'shape', ()))}" for name, value in feed.items()]
    shown = ", ".join(shapes[:_SHOWN_INPUTS])
    if len(shapes) > _SHOWN_INPUTS:
        shown += ", ..."
    return [OnDisk(feed, workspace.scratch)], f"1 synthetic: {shown or 'no inputs'}"


def _fitted(workspace: Workspace, model: Loaded, feeds: list[OnDisk]) -> list[OnDisk]:
    """The same values, in the types of this model's inputs."""
    with _naming(model):
        return [OnDisk(conform(feed.load(), model.model), workspace.scratch) for feed in feeds]


def _notes(backend: Backend, models: list[Loaded]) -> Iterator[str]:
    if not backend.is_gpu:
        return
    unbound = [model.name for model in models if not can_bind(model.model)]
    for name in unbound:
        yield f"The times of {name} include copying its inputs and outputs, since not all are tensors of numbers."
    if len(unbound) < len(models):
        yield "With I/O binding, inputs and outputs stay on the GPU, so copying them is not timed."
    if backend.fault:
        yield f"These figures mean nothing: {backend.fault}"


@contextmanager
def _naming(model: Loaded) -> Iterator[None]:
    try:
        yield
    except RunError as error:
        raise InputError(f"{model.name}: onnxruntime cannot run it: {error}.") from None
    except InputError as error:
        raise InputError(f"{model.name}: {error}") from None
