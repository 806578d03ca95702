"""Compares what the two files give as they are, with none of our own edits.

All other figures come from graphs whose functions we inlined and whose values we renamed. A fault in that would be in
the reference and in the candidate alike, and so could not show. An x86 CPU computes half-precision nodes in fp32, so
this says nothing about rounding, and is held only loosely.
"""

from __future__ import annotations

from onnx_fp16.errors import RunError
from onnx_fp16.graph import walk
from onnx_fp16.report import Dropped
from onnx_fp16.runtime.feeds import Outputs
from onnx_fp16.runtime.loading import is_large
from onnx_fp16.runtime.portable import as_written
from onnx_fp16.runtime.providers import cpu_computes_in_half
from onnx_fp16.storage.reader import Loaded
from onnx_fp16.verification.compare.error import Terms, difference
from onnx_fp16.verification.comparison import Comparison
from onnx_fp16.verification.judge import Judge

_TOLERANCES = 10
_FP32_NOISE = 1e-5  # onnxruntime optimises the two files differently, so even a tolerance of 0 must allow this.
_NAME = "the comparison of the two files as they are"


def compare_as_written(judge: Judge, given: Outputs | None, comparison: Comparison) -> str | Dropped | None:
    """`given` is what the candidate's file gave for the first sample. Returns a failure, or why none could be seen."""
    sample, source = judge.evidence.samples[0], judge.source_file
    if given is None:
        return Dropped(_NAME, "the converted file was not run whole on the first sample")
    if judge.seeds:
        return Dropped(_NAME, "the model draws random numbers")
    if judge.backend.is_simulated and cpu_computes_in_half():
        return Dropped(_NAME, f"this CPU adds up in fp16, which says nothing about {judge.target.label}")
    if comparison.row_scores[sample].max() > 1:
        return None  # That miss has been counted.
    try:
        expected = _run_the_source(judge, source) if source and _has_inner_graphs(source) else sample.expected.load()
    except RunError as error:
        return Dropped(_NAME, f"the source does not run as it is: {error}")

    # On a CPU a selection may break its near ties in yet another way.
    steps = judge.reference.downstream([step.outputs[-1] for step in judge.selecting], lambda *_: True)
    selected = {name for step in (*judge.selecting, *steps) for name in step.outputs}
    for name, tolerance in judge.evidence.tolerances.items():
        if not isinstance(tolerance, float) or name in selected:
            continue
        terms = Terms(judge.config.atol, sample.profiles[name], counted=sample.counted.get(name))
        found = difference(expected[name], given[name], terms)
        if found.relative_l2 > _TOLERANCES * max(tolerance, _FP32_NOISE):
            return f"Run as the two files are, output {name!r} differs on {sample.name}: {found.cause}."
    return None


def _has_inner_graphs(file: Loaded) -> bool:
    """Without them, the reference has the very nodes of the file."""
    return bool(file.model.functions) or any(map(walk.subgraphs, file.model.graph.node))


def _run_the_source(judge: Judge, source: Loaded) -> Outputs:
    if is_large(source):
        raise RunError("it is too large to be loaded whole")
    with judge.backend.simulation.executor.open(as_written(source, judge.backend.scratch)) as session:
        return session.run(judge.evidence.samples[0].feed.load())
