"""The docs' decoding loop on the flan-t5-small that `run` converted. Runs in onnx-fp16's own environment."""

import os
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from tests.export.helpers import assert_greedy, documented

NAME = "google/flan-t5-small"


@pytest.mark.parametrize(
    "prompt",
    [
        "Translate to German: My brother and his wife have lived in a small town by the sea since the war ended.",
        "Write a story about a lighthouse keeper.",
    ],
)
def test_flan_t5_decodes_torchs_tokens(prompt):
    ids = AutoTokenizer.from_pretrained(NAME)(prompt, return_tensors="np")["input_ids"]

    tokens = documented("answer")(Path(os.environ["INTEROP_DIR"], "models", NAME), ids, start_token=0)

    logits = AutoModelForSeq2SeqLM.from_pretrained(NAME)(torch.tensor(ids), labels=torch.tensor(tokens)).logits
    assert_greedy(tokens, logits.detach().numpy(), near_tie=0.02)
