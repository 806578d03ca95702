"""One model of a pipeline, and how a call to it maps to the inputs and outputs of its graph."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from onnx_fp16.export.tracing import Computation, Tensors
from onnx_fp16.runtime.feeds import Feed

# optimum's names, where they differ from those of the arguments.
_INPUT_NAMES = {"z": "latent_sample", "x": "sample"}
_OUTPUT_NAMES = {
    "unet": "out_sample",
    "transformer": "out_hidden_states",
    "vae_decoder": "sample",
    "vae_encoder": "latent_parameters",
}

Arguments = dict[str, Any]
Listener = Callable[[Arguments, Any], None]
"""Is given the arguments of a call by name, and its result, which it may change in place."""


@dataclass(frozen=True)
class Part:
    name: str
    """The folder of its graph."""
    module: Any
    method: str

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        original = getattr(self.module, self.method)
        signature = inspect.signature(original)

        def call(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            listener(dict(zip(signature.parameters, args, strict=False)) | kwargs, result)
            return result

        call.__signature__ = signature  # type: ignore[attr-defined]
        setattr(self.module, self.method, call)
        try:
            yield
        finally:
            delattr(self.module, self.method)

    def feed(self, arguments: Arguments) -> Feed:
        """The tensors of a call. A timestep is a float, since some schedulers take fractions of a step."""
        tensors: Tensors = {}
        _with_tensors(arguments, tensors.setdefault)
        if "timestep" in tensors:
            tensors["timestep"] = tensors["timestep"].float()
        return {name: value.detach().numpy().copy() for name, value in tensors.items()}

    def outputs(self, result: Any) -> Tensors:
        """The tensors of a result, by their names in the graph."""
        if self.name.startswith("text_encoder"):
            tensors = {name: value for name, value in result.items() if isinstance(value, torch.Tensor)}
            return tensors | {f"hidden_states.{at}": each for at, each in enumerate(result.get("hidden_states", ()))}
        first = result if isinstance(result, torch.Tensor) else result[0]
        # A VAE's encoder returns a distribution, of which the graph gives the parameters.
        return {_OUTPUT_NAMES.get(self.name, "output"): first if isinstance(first, torch.Tensor) else first.parameters}

    def computation(self, arguments: Arguments) -> Computation:
        """The same call on other tensors. Its other arguments become constants of the graph."""
        function = getattr(self.module, self.method)

        def compute(feed: Tensors) -> Tensors:
            return self.outputs(function(**_with_tensors(arguments, lambda name, _: feed[name])))

        return Computation(self.module, compute)


def parts_of(pipeline: Any) -> list[Part]:
    parts = []
    for name, component in pipeline.components.items():
        if name in ("vae", "vqvae", "movq") and component is not None:
            parts += [Part("vae_decoder", component, "decode"), Part("vae_encoder", component, "encode")]
        elif isinstance(component, torch.nn.Module):
            parts.append(Part(name, component, "forward"))
    return parts


def _with_tensors(value: Any, exchange: Callable[[str, torch.Tensor], torch.Tensor], name: str = "") -> Any:
    """`value`, with each tensor in it exchanged. A tensor is named after its key, and in a list by its number too."""
    if isinstance(value, torch.Tensor):
        return exchange(_INPUT_NAMES.get(name, name), value)
    if isinstance(value, Mapping):
        return {key: _with_tensors(each, exchange, key) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_with_tensors(each, exchange, f"{name}.{at}") for at, each in enumerate(value)]
    return value
