"""Write a random Llama in bf16 shards, one at a time: python -m benchmarks.llama SIZE FOLDER."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from onnx_fp16.libraries import import_torchvision

SIZES = {"0.5B": (2048, 5632, 9, 4), "1.1B": (2048, 5632, 22, 4), "7B": (4096, 11008, 32, 32)}
"""The width, the inner width, the layers, and the heads of the keys."""

_TENSORS_IN_A_SHARD = 27
_OFFSETS = 2**24


def write(size: str, folder: Path) -> None:
    import_torchvision()
    import torch
    from safetensors.torch import save_file
    from transformers import LlamaConfig, LlamaForCausalLM

    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_key_value_heads")
    config = LlamaConfig(**dict(zip(names, SIZES[size], strict=True)), architectures=["LlamaForCausalLM"])
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = [(name, each.shape) for name, each in LlamaForCausalLM(config).state_dict().items()]
    torch.manual_seed(0)
    pool = (torch.randn(max(shape.numel() for _, shape in shapes) + _OFFSETS) * config.initializer_range).bfloat16()

    def values(shape: torch.Size) -> torch.Tensor:
        """Drawing billions of numbers takes minutes, so each matrix is another stretch of the same ones."""
        start = int(torch.randint(_OFFSETS, ()))
        return pool[start : start + shape.numel()].reshape(shape).clone() if len(shape) > 1 else pool.new_ones(shape)

    files = {}
    for first in range(0, len(shapes), _TENSORS_IN_A_SHARD):
        shard = {name: values(shape) for name, shape in shapes[first : first + _TENSORS_IN_A_SHARD]}
        save_file(shard, folder / f"model-{first:05}.safetensors", {"format": "pt"})
        files |= dict.fromkeys(shard, f"model-{first:05}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


if __name__ == "__main__":
    write(sys.argv[1], Path(sys.argv[2]))
