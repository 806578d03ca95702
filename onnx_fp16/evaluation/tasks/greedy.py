"""Greedy decoding with a decoder's own cache, as transformers' `generate` does it."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from onnx_fp16.evaluation.model_pair import Graphs
from onnx_fp16.evaluation.subject import Subject
from onnx_fp16.evaluation.tasks.base import feed_for
from onnx_fp16.interface.decoding import decode, first_feed
from onnx_fp16.runtime.feeds import Feed, Outputs
from onnx_fp16.samples.by_graph import start_token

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
        steps = self._scores(graphs, prompt, context or {}, chosen=tokens)
        for step, scores in enumerate(islice(steps, max(min(most, self.positions - len(prompt)), 0))):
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
            scores = next(self._scores(graphs, tokens, context, chosen=[]))
            tokens += [languages[scores[languages].argmax()], settings["task_to_id"]["transcribe"]]
        return tokens + [settings[key] for key in ("no_timestamps_token_id", "forced_bos_token_id") if key in settings]

    def _scores(self, graphs: Graphs, prompt: Sequence[int], context: Feed, chosen: list[int]) -> Iterator[np.ndarray]:
        """The scores of each next token. Before it asks for more, the caller adds its choice to `chosen`."""
        interface = self._subject.interface

        def run(feed: Feed) -> Outputs:
            return graphs.model(feed_for(self._subject, feed))

        start = first_feed(interface, {"input_ids": np.array([prompt]), **context})
        for _, outputs in decode(interface, interface.cache, run, start, lambda _: np.array([chosen[-1:]])):
            yield np.array(outputs["logits"][0, -1], np.float32)
