"""Batches padded to the sizes that fp16 kernels run fastest on."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack, suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

from google.protobuf.message import EncodeError
from onnx import ModelProto

from onnx_fp16.config import OptimizationConfig, Positive, checked
from onnx_fp16.errors import InputError
from onnx_fp16.evaluation.padding.axes import Wanted
from onnx_fp16.evaluation.padding.fill import Cuts, cut
from onnx_fp16.evaluation.padding.padder import MULTIPLE, Padder
from onnx_fp16.graph.canonical import canonicalise
from onnx_fp16.graph.flow import Flow
from onnx_fp16.pipeline.workspace import checked_config, open_workspace
from onnx_fp16.runtime.backends import Backend
from onnx_fp16.storage import hub
from onnx_fp16.storage.reader import ModelSource, load


def pad_batch(
    model: ModelSource,
    feed: Mapping[str, Any],
    config: OptimizationConfig | None = None,
    *,
    axes: Wanted | None = None,
    multiple: int = MULTIPLE,
) -> tuple[dict[str, Any], Callable[[Any], Any]]:
    """The feed with its sequence axes rounded up to `multiple`, and a function that cuts the outputs back.

    That function takes the list that `session.run(None, padded)` returns, or a dict by output name.
    Nothing changes if `config.fp16` is off, and entries that are no inputs, such as labels, never do.
    `axes` names the axes to pad; by default, all that a mask or lengths cover. The model is run on the
    CPU to check that the outputs stay the same, as a rule only for a batch that is the longest so far.
    """
    config, multiple = checked_config(config), checked("multiple", multiple, Positive)
    if not isinstance(feed, Mapping):
        raise InputError(f"A feed must be a dict of arrays by input name, not {type(feed).__name__}.")
    if not config.fp16:
        return dict(feed), partial(_unpad, [], {})
    with open_workspace(config) as workspace, ExitStack() as sessions:
        canonical = cache(lambda: canonicalise(load(model, workspace.scratch)).model)
        runner = cache(lambda: sessions.enter_context(Backend(workspace.target, workspace.scratch).open(canonical())))
        known = _remembered((_identity(model), *config.input_roles.items()))
        if not known:
            known.append(Padder(Flow(canonical()), workspace.target.half, config.input_roles))
        padder = known[0]
        plan = padder.plan(padder.interface.feed(feed), lambda values: runner().run(values), axes, multiple)
    return padder.apply(plan.extensions, dict(feed)), partial(_unpad, list(padder.interface.outputs), plan.cuts)


@lru_cache(maxsize=8)
def _remembered(identity: Hashable) -> list[Padder]:
    """The place of this model's padder."""
    return []


def _identity(model: ModelSource) -> Hashable:
    """Changes when the model does."""
    with suppress(OSError, TypeError, ValueError, EncodeError):  # Loading says what is wrong, if anything is.
        if isinstance(model, ModelProto):
            return hashlib.sha256(model.SerializeToString()).digest()
        if str(model).startswith(hub.PREFIX):
            return str(model)
        found = Path(model).stat()
        return Path(model).resolve(), found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
    return object()


def _unpad(names: list[str], cuts: Cuts, outputs: Any) -> Any:
    if isinstance(outputs, Mapping):
        return cut(outputs, cuts)
    if not cuts:
        return outputs
    if not isinstance(outputs, list | tuple) or len(outputs) != len(names):
        raise InputError(f"unpad takes a list of all {len(names)} outputs in order, or a dict of some by name.")
    return list(cut(dict(zip(names, outputs, strict=True)), cuts).values())
