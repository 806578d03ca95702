"""The last check of a vision-language model: an answer about a photograph, through all three of its graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto

from onnx_fp16.config import OptimizationConfig, tolerance_of
from onnx_fp16.errors import InputError, RunError, warn
from onnx_fp16.graph.canonical import canonicalise
from onnx_fp16.graph.flow import Flow
from onnx_fp16.interface import Interface
from onnx_fp16.interface.decoding import first_feed, next_feed
from onnx_fp16.libraries import is_installed
from onnx_fp16.pipeline.source import as_it_is, quantised
from onnx_fp16.pipeline.workspace import open_workspace
from onnx_fp16.progress import advance
from onnx_fp16.report.data import Answer
from onnx_fp16.runtime.backends import choose_backend
from onnx_fp16.runtime.feeds import Feed, Outputs
from onnx_fp16.samples.builtin import photographs
from onnx_fp16.samples.conversations import EMBEDDINGS, PROMPTS, embedded, image_token
from onnx_fp16.samples.preprocessing import Preprocessor
from onnx_fp16.storage.folder import ModelFolder
from onnx_fp16.storage.reader import load
from onnx_fp16.verification.compare.error import relative_error

_TOKENS = 24
_TOLERANCES = 2  # The encoder and the decoder may each use one.
_CENTRED = 5  # As for one graph, logits without their mean may be ten tolerances off.


def compare_answers(
    folder: ModelFolder, parts: Sequence[tuple[Path, Path]], config: OptimizationConfig
) -> Answer | None:
    """`parts` has the source and the converted file of the encoder, the embeddings and the decoder."""
    preprocessor = Preprocessor(folder, trust_remote_code=config.trust_remote_code)
    if not (is_installed("transformers") and preprocessor.has_files("image")):
        warn("Without the model's processor and the export extra, its three graphs were not run together.")
        return None
    advance("answer a question in each precision")
    (_, unseen, *_), _ = photographs()
    batch, token = preprocessor.conversation(unseen, PROMPTS[0]), image_token(folder)
    with open_workspace(config) as workspace:
        backend = choose_backend(config, workspace.target, workspace.scratch).for_first_check
        sources = [quantised(workspace, as_it_is(load(path, workspace.scratch))).canonical.model for path, _ in parts]
        converted = [canonicalise(load(path, workspace.scratch)).model for _, path in parts]
        try:
            expected = _logits(sources, backend.open_reference, batch, token, ())
            actual = _logits(converted, backend.open, batch, token, expected.argmax(-1))
        except RunError as refusal:
            raise InputError(f"The graphs of {folder.name} do not answer together: {refusal}.") from None
    centred = [each - each.mean(-1, keepdims=True) for each in (expected, actual)]
    errors = [*map(relative_error, expected, actual), *(each / _CENTRED for each in map(relative_error, *centred))]
    error, limit = float(np.max(errors)), _TOLERANCES * tolerance_of(config)
    return Answer(
        prompt=PROMPTS[0],
        text=preprocessor.tokenizer.decode(expected.argmax(-1).tolist(), skip_special_tokens=True),
        tokens=len(expected),
        top1_agreement=float(np.mean(expected.argmax(-1) == actual.argmax(-1))),
        error=error,
        limit=limit,
        passed=error <= limit,
    )


def _logits(
    models: Sequence[ModelProto], open_model: Callable[[ModelProto], Any], batch: Feed, token: int, forced: Any
) -> np.ndarray:
    """Those of each new token. The tokens that are fed back are the `forced` ones, or else the model's own."""
    interfaces = [Interface(Flow(model)) for model in models]
    with ExitStack() as stack:

        def runner(model: ModelProto, interface: Interface) -> Callable[[Feed], Outputs]:
            opened = stack.enter_context(open_model(model))
            return lambda values: opened.run(interface.feed(values))

        see, embed, step = map(runner, models, interfaces)
        decoder, logits = interfaces[-1], []
        feed = first_feed(decoder, batch | {EMBEDDINGS: embedded(batch, token, see, embed)})
        for at in range(_TOKENS):
            outputs = step(feed)
            logits.append(outputs["logits"][0, -1].astype(np.float32))
            chosen = np.array([[forced[at] if len(forced) else logits[-1].argmax()]])
            feed = next_feed(decoder, decoder.cache, feed, outputs, chosen) | embed({"input_ids": chosen})
    return np.stack(logits)
