"""A sentence-transformers model, with its pooling, dense layers and normalisation."""

from __future__ import annotations

from onnx_fp16.errors import InputError, warn
from onnx_fp16.export.checkpoint import MODEL_OPTIONS, Checkpoint
from onnx_fp16.export.recipes.one_pass import trace_once
from onnx_fp16.export.tracing import Computation, Exported, Tensors
from onnx_fp16.libraries import explained, quietly, require


def export_sentence_model(checkpoint: Checkpoint) -> Exported:
    require("Exporting a sentence-transformers model", "sentence_transformers")
    folder = checkpoint.folder
    with explained(f"{folder.name} could not be loaded by sentence-transformers"), quietly():
        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer(
            str(folder.path),
            device="cpu",
            trust_remote_code=checkpoint.trust_remote_code,
            model_kwargs=dict(MODEL_OPTIONS),
        )
    backbone = model.transformers_model
    if backbone is None:
        raise InputError(f"{folder.name} has no transformer as its first module, so it cannot be exported.")
    backbone.config.use_cache = False
    pools_every_token = all(getattr(module, "include_prompt", True) for module in model.modules())
    if not pools_every_token:
        warn(
            f"{folder.name} leaves prompts out of its pooling, and a graph cannot tell where a prompt ends. So it has "
            "no sentence_embedding output. sentence-transformers pools its last_hidden_state rightly."
        )

    def compute(feed: Tensors) -> Tensors:
        features = model(dict(feed))
        if not pools_every_token:
            return {"last_hidden_state": features["token_embeddings"]}
        embedding = features["sentence_embedding"]
        return {
            "last_hidden_state": features["token_embeddings"],
            "sentence_embedding": embedding[:, : model.truncate_dim] if model.truncate_dim else embedding,
        }

    return trace_once(checkpoint, Computation(model, compute), checkpoint.batches(backbone))
