"""Real models from Hugging Face, with default settings."""

import numpy as np
import pytest

from onnx_fp16 import OptimizationConfig, optimize
from tests.export.helpers import assert_greedy, cosines, documented, run
from tests.export.tiny_models import torch, transformers

pytestmark = pytest.mark.hub

TEXTS = [
    "Tides are caused by the moon.",
    "ok",
    "Our quarterly revenue rose 12 %, driven by strong demand in Brazil and a weaker euro. " * 6,
    "¿Dónde está la biblioteca?",
    "SELECT name FROM users WHERE id = 7;",
]


@pytest.mark.parametrize("output_dtype", ["float32", "float16"])
def test_minilm_is_half_the_size_and_embeds_as_encode_does(output_dtype, tmp_path):
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    optimize(name, tmp_path, OptimizationConfig(output_dtype=output_dtype))

    path, model = tmp_path / "onnx/model_fp16.onnx", SentenceTransformer(name, device="cpu")
    embeddings = run(path, model.tokenizer(TEXTS, padding=True))["sentence_embedding"]
    assert path.stat().st_size <= 0.51 * 4 * sum(weight.numel() for weight in model.parameters())
    assert embeddings.dtype == output_dtype
    assert cosines(embeddings, model.encode(TEXTS)).min() >= 0.9999


@pytest.mark.slow
def test_distilgpt2_decodes_torchs_tokens(tmp_path):
    name = "distilbert/distilgpt2"
    optimize(name, tmp_path)
    prompt = transformers.AutoTokenizer.from_pretrained(name)("The old lighthouse keeper", return_tensors="np")

    tokens = documented("continue_text")(tmp_path, prompt["input_ids"])

    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    logits = model(torch.tensor(np.hstack([prompt["input_ids"], tokens[:, :-1]]))).logits[:, -20:]
    # Its logits lie between -64 and -128, where fp16 steps by 1/16.
    assert_greedy(tokens, logits.detach().numpy(), near_tie=2 / 16)
