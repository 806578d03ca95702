"""Makes a mixture of experts traceable.

torch runs only the experts that the router chose, in a Python loop, so a trace would hold only those. While a graph
is traced, every expert therefore computes every token, and the router's weights, zero for most, combine the results.
Outside a trace the model runs its own code, which the export is then checked against.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

_Forward = Callable[..., torch.Tensor]


def export_all_experts(model: torch.nn.Module) -> None:
    for module in model.modules():
        if hasattr(module, "has_gate") and hasattr(module, "is_transposed"):
            _use_in_traces(module, _stacked_experts)
        elif isinstance(module, torch.nn.ModuleDict) and "expert_0" in module:
            _use_in_traces(module, _listed_experts)


def _use_in_traces(module: Any, all_experts: _Forward) -> None:
    own, traced = module.forward, partial(all_experts, module)
    module.forward = lambda *args, **kwargs: (traced if torch.compiler.is_exporting() else own)(*args, **kwargs)


def _stacked_experts(
    experts: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """transformers' usual form, with the weights of all experts in one tensor. Values are [experts, tokens, width]."""

    def project(values: torch.Tensor, name: str) -> torch.Tensor:
        weight = getattr(experts, name)
        product = values @ (weight if experts.is_transposed else weight.transpose(1, 2))
        return product + getattr(experts, f"{name}_bias")[:, None] if experts.has_bias else product

    if experts.has_gate:
        inner = experts._apply_gate(project(hidden_states[None], "gate_up_proj"))
    else:
        inner = experts.act_fn(project(hidden_states[None], "up_proj"))
    answers = project(inner, "down_proj")
    numbers = torch.arange(answers.shape[0])
    if getattr(experts, "has_post_expert_norm", False):
        by_row = numbers[:, None].expand(answers.shape[:2]).flatten()
        answers = experts._apply_post_expert_norm(answers.flatten(0, 1), by_row).reshape(answers.shape)
    is_chosen = top_k_index[None] == numbers[:, None, None]
    shares = torch.where(is_chosen, top_k_weights[None], 0.0).sum(-1, keepdim=True)
    return (answers * shares).sum(0)


def _listed_experts(
    experts: Any, hidden_states: torch.Tensor, selected_experts: torch.Tensor, routing_weights: torch.Tensor
) -> torch.Tensor:
    """The form of Switch Transformers: a module for each expert, and the choice as [tokens, k, experts] flags."""
    shares = (selected_experts.to(routing_weights.dtype) * routing_weights[..., None]).sum(1)
    answers = [experts[f"expert_{at}"](hidden_states) * shares[:, at, None] for at in range(len(experts))]
    return sum(answers[1:], answers[0])
