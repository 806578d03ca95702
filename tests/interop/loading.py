"""Converted folders in other libraries, with no extra arguments. Started by `run`, in its own environment."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from optimum.onnxruntime import ORTModelForCausalLM, ORTModelForFeatureExtraction, ORTModelForSeq2SeqLM
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

WORK = Path(os.environ["INTEROP_DIR"])
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["Tides are caused by the moon.", "ok", "Revenue rose 12 %, driven by demand in Brazil and Peru."]


def folder(model_id):
    return str(WORK / "models" / model_id)


def in_sentence_transformers():
    before = sorted(Path(folder(MINILM)).rglob("*"))
    model = SentenceTransformer(folder(MINILM), backend="onnx")
    # Had it not found the graph, it would have exported one of its own.
    assert Path(model[0].auto_model.path) in before
    return model.encode(TEXTS)


def in_optimum():
    batch = AutoTokenizer.from_pretrained(folder(MINILM))(TEXTS, padding=True, return_tensors="pt")
    hidden = ORTModelForFeatureExtraction.from_pretrained(folder(MINILM))(**batch).last_hidden_state
    return torch.nn.functional.normalize((hidden * batch["attention_mask"][..., None]).sum(1)).numpy()


def in_transformers_js():
    command = ["node", WORK / "node/embed.mjs", folder(MINILM), *TEXTS]
    return np.array(json.loads(subprocess.check_output(command).splitlines()[-1]))


@pytest.mark.parametrize("embed", [in_sentence_transformers, in_optimum, in_transformers_js])
def test_minilm_gives_torchs_embeddings(embed):
    actual, expected = embed(), SentenceTransformer(MINILM, device="cpu").encode(TEXTS)

    assert ((actual * expected).sum(axis=1) / np.linalg.norm(actual, axis=1)).min() >= 0.9999


@pytest.mark.parametrize(
    ("model_id", "onnx_class", "torch_class", "padding_side"),
    [
        ("distilbert/distilgpt2", ORTModelForCausalLM, AutoModelForCausalLM, "left"),
        ("google/flan-t5-small", ORTModelForSeq2SeqLM, AutoModelForSeq2SeqLM, "right"),
    ],
)
def test_optimum_generates_torchs_tokens(model_id, onnx_class, torch_class, padding_side):
    tokenizer = AutoTokenizer.from_pretrained(folder(model_id), padding_side=padding_side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    prompts = [
        "Translate to German: My brother lives in a small town by the sea.",
        "The capital of France is",
    ]
    batch = tokenizer(prompts, padding=True, return_tensors="pt")

    actual = onnx_class.from_pretrained(folder(model_id)).generate(**batch, max_new_tokens=20)

    assert actual.tolist() == torch_class.from_pretrained(model_id).generate(**batch, max_new_tokens=20).tolist()
