"""Greedy decoding with a decoder's own cache, as transformers' `generate` does it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_fp16.evaluation.subject import Subject
from onnx_fp16.evaluation.tasks.base import Graphs, feed_for
from onnx_fp16.runtime.feeds import Feed
from onnx_fp16.samples.dealing import start_token
from onnx_fp16.samples.scenario import PAST, SWITCH, Prompter, as_past

_USUAL_POSITIONS = 512


class Greedy:
    """Of generation_config.json it follows the first, last and suppressed tokens. It applies no penalties."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        files = (folder.read_json("generation_config.json") for folder in subject.folders)
        generation: dict[str, Any] = next(filter(None, files), {})
        stated = (subject.settings.get("decoder") or {}, subject.settings, generation)
        self._settings: dict[str, Any] = {k: v for part in stated for k, v in part.items() if v is not None}
        self._ends = set(np.ravel(self._settings.get("eos_token_id", [])).tolist())
        inputs = subject.interface.inputs
        caches = {name: spec.shape or () for name, spec in inputs.items() if name.startswith(PAST)}
        self._cache_shapes = {name: [size or "" for size in shape] for name, shape in caches.items()}
        limits = (self._settings.get(key) for key in ("max_target_positions", "max_position_embeddings", "n_positions"))
        self.positions: int = next(filter(None, limits), _USUAL_POSITIONS)

    def answer(self, graphs: Graphs, encoder_values: Feed, most: int) -> list[int]:
        """What an encoder-decoder says to one input."""
        assert graphs.encoder and self._subject.encoder
        hidden = graphs.encoder(feed_for(self._subject.encoder, encoder_values))["last_hidden_state"]
        mask = np.ones(hidden.shape[:2], np.int64)
        context = {"encoder_hidden_states": hidden, "encoder_attention_mask": mask}
        return self.continuation(graphs, self._first_tokens(graphs, context), most, context)

    def continuation(self, graphs: Graphs, prompt: Sequence[int], most: int, context: Feed | None = None) -> list[int]:
        """Up to `most` tokens after `prompt`, without the one that ends the text."""
        tokens: list[int] = []
        cache: Feed = {}
        for step in range(min(most, self.positions - len(prompt))):
            scores = self._next_scores(graphs, [*prompt, *tokens], cache, context or {})
            scores[self._settings.get("suppress_tokens", [])] = -np.inf
            if not step:
                scores[self._settings.get("begin_suppress_tokens", [])] = -np.inf
            token = int(scores.argmax())
            if token in self._ends or not np.isfinite(scores[token]):
                break
            tokens.append(token)
        return tokens

    def _first_tokens(self, graphs: Graphs, context: Feed) -> list[int]:
        """Whisper is also told the language, which it first detects, and to transcribe without timestamps."""
        settings, tokens = self._settings, [start_token(self._subject.folders[0])]
        if languages := list(settings.get("lang_to_id", {}).values()):
            scores = self._next_scores(graphs, tokens, {}, context)
            tokens += [languages[scores[languages].argmax()], settings["task_to_id"]["transcribe"]]
        return tokens + [settings[key] for key in ("no_timestamps_token_id", "forced_bos_token_id") if key in settings]

    def _next_scores(self, graphs: Graphs, tokens: list[int], cache: Feed, context: Feed) -> np.ndarray:
        """Runs one step, and updates `cache`. With a filled one, only the last token is read."""
        ids = np.array([tokens])
        values = Prompter(graphs.model, self._cache_shapes, context).first_feed(ids, np.ones_like(ids))
        if cache:
            newest = {name: values[name][..., -1:] for name in ("input_ids", "position_ids", "cache_position")}
            values |= {**newest, **cache, SWITCH: np.array([True])}
        outputs = graphs.model(feed_for(self._subject, values))
        if self._cache_shapes:  # A merged decoder returns the encoder's cache only once.
            cache.update({name: past for name, past in as_past(outputs).items() if past.size})
        return np.array(outputs["logits"][0, -1], np.float32)
