"""The last verdict on a diffusers pipeline: one picture from torch, and the same one from the converted graphs.

Each graph has passed on its own by then. But a denoiser is fed its own output many times, and its errors can add up.
"""

import base64
from collections.abc import Mapping
from contextlib import ExitStack
from io import BytesIO
from pathlib import Path, PurePosixPath

import numpy as np

from onnx_fp16.config import OptimizationConfig
from onnx_fp16.errors import InputError, RunError
from onnx_fp16.graph.canonical import canonicalise
from onnx_fp16.pipeline.workspace import open_workspace
from onnx_fp16.progress import advance
from onnx_fp16.report import Picture
from onnx_fp16.runtime.backends import choose_backend
from onnx_fp16.samples.given import GivenForFolder
from onnx_fp16.storage.folder import ModelFolder
from onnx_fp16.storage.reader import load
from onnx_fp16.verification.compare.measures import psnr

_LEAST_PSNR = {"float16": 30.0, "bfloat16": 20.0}
_UNSEEN_SEED = 1000  # The samples were drawn from the first few.


def compare_pictures(
    folder: ModelFolder, graphs: Mapping[str, Path], config: OptimizationConfig, given: GivenForFolder | None
) -> Picture:
    """`graphs` are the converted files, by their names in the output folder."""
    from onnx_fp16.export.diffusion.drawing import STEPS, Pipeline, prompts_from

    advance("draw a picture in each precision")
    pipeline, prompt = Pipeline(folder, config.trust_remote_code), prompts_from(given)[0]
    expected = pipeline.draw(prompt, _UNSEEN_SEED, {})
    with open_workspace(config) as workspace, ExitStack() as runners:
        backend = choose_backend(config, workspace.target, workspace.scratch)
        try:
            runs = {}
            for name, path in graphs.items():
                runner = backend.open(canonicalise(load(path, workspace.scratch)).model)
                runs[PurePosixPath(name).parent.name] = runners.enter_context(runner).run
            actual = pipeline.draw_with(prompt, _UNSEEN_SEED, runs)
        except RunError as error:
            raise InputError(f"The converted graphs of {folder.name} do not draw a picture: {error}.") from None
    found, least = psnr(actual, expected), _LEAST_PSNR[config.half_type]
    return Picture(
        prompt=prompt,
        steps=STEPS,
        psnr=found,
        least_psnr=least,
        passed=found >= least,
        fp32_png=_png(expected),
        fp16_png=_png(actual),
    )


def _png(picture: np.ndarray) -> str:
    from PIL import Image

    levels = (np.nan_to_num(picture).clip(0, 1) * 255).round().astype(np.uint8)
    stream = BytesIO()
    Image.fromarray(levels if levels.shape[-1] == 3 else levels[..., 0]).save(stream, "PNG")
    return base64.b64encode(stream.getvalue()).decode()
