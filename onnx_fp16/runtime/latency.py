"""Times a model as it would be deployed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from onnx import ModelProto, TensorProto

from onnx_fp16.errors import RunError
from onnx_fp16.progress import advance
from onnx_fp16.report.latency import Latency
from onnx_fp16.runtime.backends import Backend
from onnx_fp16.runtime.executor import Phase
from onnx_fp16.runtime.feeds import Feed, Outputs, declared_types, retyped
from onnx_fp16.runtime.portable import as_written
from onnx_fp16.storage.reader import Loaded

# For each feed, at least. The seconds are shared among the feeds.
WARM_UP_RUNS, WARM_UP_SECONDS = 3, 0.5
TIMED_RUNS, TIMED_SECONDS = 10, 2.0


def measure_latency(
    model: Loaded,
    feeds: Sequence[Callable[[], Feed]],
    backend: Backend,
    later_steps: Callable[[Feed, Outputs], list[Feed]] | None = None,
) -> Latency:
    """Time the model on each feed in turn, which the functions in `feeds` load.

    Feeds are not mixed: on CUDA a new shape costs a search for kernels, and sizes would pass for noise. But a decoder
    meets a new shape with each token. So its `later_steps`, which follow from the first, are timed once each.
    """
    serving = backend.target.serving(model.model, backend.version)
    options = tuple(serving.provider_options.items()) if serving else ()
    executor = replace(backend.executor, as_deployed=True, tf32=True, provider_options=options)
    bind = backend.is_gpu and can_bind(model.model)
    warm_up = Phase(WARM_UP_RUNS, WARM_UP_SECONDS / len(feeds))
    timed = Phase(TIMED_RUNS, TIMED_SECONDS / len(feeds))
    times, rows = [], []
    with executor.open(as_written(model, backend.scratch), timed=True) as session:
        for done, load_feed in enumerate(feeds):
            advance(f"time {model.name}", done, len(feeds))
            feed = load_feed()
            times.append(session.time_runs(feed, bind, warm_up, timed))
            rows.append(batch_size(model.model, feed))
        steps = later_steps(feed, session.run(feed)) if later_steps else []
        by_step: list[float] = []
        with suppress(RunError):  # The model may have fewer positions left.
            by_step.extend(session.time_once(retyped(step, declared_types(model.model)), bind) for step in steps)
    latency = summarise(model.name, times, rows, session.cpu_nodes)
    return replace(latency, new_token=float(np.median(by_step))) if by_step else latency


def summarise(
    name: str, times: Sequence[Sequence[float]], rows: Sequence[int], cpu_nodes: list[str] | None = None
) -> Latency:
    """Each feed counts once, however often it ran."""
    low, median, high = np.mean([np.percentile(each, (10, 50, 90)) for each in times], axis=0).tolist()
    return Latency(name, median, low, high, sum(rows) / len(rows) / median, sum(map(len, times)), cpu_nodes)


def can_bind(model: ModelProto) -> bool:
    """Only tensors of numbers can stay on a GPU."""
    kinds = (value.type.tensor_type.elem_type for value in (*model.graph.input, *model.graph.output))
    return all(kind not in (TensorProto.UNDEFINED, TensorProto.STRING) for kind in kinds)


def batch_size(model: ModelProto, feed: Feed) -> int:
    """The first axis of the first input that has one."""
    shapes = (getattr(feed.get(value.name), "shape", ()) for value in model.graph.input)
    return next((shape[0] for shape in shapes if shape), 1)
