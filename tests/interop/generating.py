"""onnxruntime-genai and transformers.js generate from the folders that `run` converted."""

import json
import os
import subprocess
from pathlib import Path

from onnx_fp16.samples import media
from onnx_fp16.samples.preprocessing import Preprocessor
from tests.export.tiny_models import torch, transformers

WORK = Path(os.environ["INTEROP_DIR"])
SMOLLM, SMOLVLM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPT = "The capital of France is"


def printed(*command):
    return json.loads(subprocess.check_output(list(map(str, command)), cwd=WORK / "node"))


def continued_by_torch(model, tokenizer, batch):
    tensors = {name: torch.tensor(values) for name, values in batch.items()}
    tokens = model.float().generate(**tensors, max_new_tokens=16, do_sample=False)
    return tokenizer.decode(tokens[0, batch["input_ids"].shape[1] :], skip_special_tokens=True)


def test_genai_continues_a_text_as_torch_does():
    folder, script = WORK / "models" / SMOLLM, Path(__file__).with_name("with_genai.py").absolute()
    tokenizer = Preprocessor(folder).tokenizer
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM)
    expected = continued_by_torch(model, tokenizer, tokenizer([PROMPT], return_tensors="np"))
    assert printed(WORK / "genai/bin/python", script, folder, PROMPT) == expected


def in_four_bits(matrix):
    """Each block of 32 gets the scale that puts its largest value at -8."""
    blocks = matrix.reshape(-1, 32)
    scales = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -8
    return ((blocks / scales).nan_to_num().round().clamp(-8, 7) * scales).reshape(matrix.shape)


def test_transformers_js_generates_what_torch_does_with_four_bits():
    """Four bits change this model's answer, so its weights are rounded in torch too."""
    folder, model = WORK / "models/q4f16", transformers.AutoModelForCausalLM.from_pretrained(SMOLLM).float()
    for weight in model.parameters():
        if weight.ndim == 2 and weight is not model.get_input_embeddings().weight:  # A table is not quantised.
            weight.data = in_four_bits(weight.data)
    tokenizer = Preprocessor(folder).tokenizer
    expected = continued_by_torch(model, tokenizer, tokenizer([PROMPT], return_tensors="np"))
    assert printed("node", "generate.mjs", folder, PROMPT) == expected


def test_transformers_js_describes_a_photograph_as_torch_does():
    folder, photograph, prompt = (
        WORK / "models/vlm",
        Path(media.__file__).with_name("temple.jpg"),
        "Describe this picture.",
    )
    preprocessor, model = Preprocessor(folder), transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM)
    expected = continued_by_torch(model, preprocessor.tokenizer, preprocessor.conversation(photograph, prompt))
    assert printed("node", "generate.mjs", folder, prompt, photograph) == expected
