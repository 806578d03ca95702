"""A report as a summary that fits one screen."""

from __future__ import annotations

import json
import math
import platform
import shlex
import subprocess
from collections import Counter
from collections.abc import Iterator
from pathlib import PurePath

from rich.filesize import decimal as size_text

from onnx_fp16.report.data import AIM, Engine, Excuse, FolderReport, KeptNode, Quantisation, Report, Stepwise, Unseen
from onnx_fp16.report.tables import labelled, printable

_OUTPUTS, _GROUPS = 4, 6
_A_LITTLE = 0.01  # A smaller share of excused values is only in the full report.
_METHODS = {
    "simulated": "in simulated {half} on the CPU",
    "cuda": "on the CUDA provider",
    "webgpu": "on the WebGPU provider",
    "arm64": "on the CPU provider of this ARM64 machine",
    "tensorrt": "on a TensorRT engine",
    "runner": "on your runner",
}


def share_text(share: float) -> str:
    """Rounded down, so that only the whole is 100 %."""
    return f"{math.floor(share * 1000 + 1e-9) / 10:g} %"


def figure_text(figure: float | None) -> str:
    return f"{figure:.1e}" if figure is not None and math.isfinite(figure) else "not finite"


def rounded_up(figure: float) -> float:
    """To two digits."""
    second_digit = 10.0 ** (math.floor(math.log10(figure)) - 1)
    return float(math.ceil(figure / second_digit) * second_digit)


def headline(report: Report) -> str:
    """The verdict, with what it holds for."""
    if report.method is None:
        return f"{report.verdict.upper()}: no model was run"
    plural = "s" * (report.sample_count != 1)
    method = _METHODS[report.method].format(half=report.half_label)
    rows = f"{report.rows:,} row{'s' * (report.rows != 1)} of " if report.rows else ""
    origin = "built-in" if report.are_samples_built_in else report.samples
    samples = f"{rows}{report.sample_count:,} {origin} sample{plural}"
    tf32 = "" if report.config.get("tf32", True) else " with TF32 off"
    return f"{report.verdict.upper()} {method}, on {samples}, for the target {report.target}{tf32}"


def quantisation_text(found: Quantisation) -> str:
    cost = "Their own cost was not measured"
    if found.top1_agreement is not None:
        agreement, divergence = share_text(found.top1_agreement), figure_text(found.kl_divergence)
        cost = f"They alone leave a top-1 agreement of {agreement}, and a KL divergence of {divergence} nats"
    elif found.error is not None:
        cost = f"They alone give an error of {figure_text(found.error)}"
    return f"4-BIT WEIGHTS: the verdict is against the 4-bit model in fp32, and does not cover them. {cost}."


def unseen_text(unseen: Unseen) -> str:
    return (
        f"{unseen.misses:,} of {unseen.rows:,} unseen rows miss, "
        f"so under {rounded_up(unseen.bound * 100):.3g} % of rows like these do (95 % confidence)"
    )


def later_traffic(report: Report) -> str:
    """What the verdict says about rows that were not given."""
    return unseen_text(report.unseen) if report.unseen else "Nothing unseen was checked, so no miss rate is known"


def next_step(report: Report) -> str:
    """The one thing that is most worth doing after this verdict."""
    if report.verdict == "failed":
        if any(not output.passed for output in report.outputs.values()) and not report.layers:
            return "Do not ship it. Run again with --report report.html, which shows where the error grows."
        return "Do not ship it. docs/troubleshooting.md has the remedy for each kind of failure."
    if report.verdict == "unverified":
        return "Check it with `onnx-fp16 verify` before you ship it."
    if report.samples == "synthetic":
        return "Run again with --samples, for a verdict on real inputs."
    if report.quantisation:
        return "Decide whether your task bears the 4-bit weights. `onnx-fp16 evaluate` scores that."
    if report.warnings:
        return "Read the warnings below before you ship it."
    used = max((each.relative_l2 / each.tolerance for each in report.outputs.values() if each.tolerance), default=0.0)
    if report.are_samples_built_in:
        return "Run again with --samples, for a verdict on your own inputs."
    if used > AIM and not report.config.get("max_miss_rate"):
        return f"Verify it on more samples before you ship it: it uses {used * 100:.0f} % of its tolerance on these."
    if report.unseen is None:
        return "Verify it on rows that it was not tuned on before you ship it, or convert it on many more."
    if report.fp16_weight_share <= 0.5:
        return f"It is right on these rows, but gains little: at most half of its weights are in {report.half_label}."
    if report.method == "simulated" and report.target == "cuda":
        return "Ship it. On a machine with an NVIDIA GPU, `onnx-fp16 verify` repeats this check on the hardware."
    if report.method == "simulated" and report.target == "webgpu":
        return "Ship it. `onnx-fp16 verify --runner` can repeat this check in a browser, as docs/runners.md shows."
    if report.method == "simulated" and report.target == "arm64":
        return "Ship it. On an ARM64 machine, `onnx-fp16 verify --target arm64` repeats this check on the hardware."
    return "Build the engine on your GPU with the command below." if report.engine and report.output else "Ship it."


def trtexec_line(engine: Engine, output: str, tf32: bool) -> str:
    """Without ranges, trtexec fixes every free axis at 1. It needs a name that has a colon in quotes."""
    flags = [f"--onnx={output}", f"--saveEngine={PurePath(output).with_suffix('.engine')}", "--stronglyTyped"]
    flags += [] if tf32 else ["--noTF32"]
    for index, bound in enumerate(("min", "opt", "max") if engine.shapes else ()):
        sizes = {f"'{n}'" if ":" in n else n: "x".join(map(str, shapes[index])) for n, shapes in engine.shapes.items()}
        flags.append(f"--{bound}Shapes={','.join(f'{name}:{size}' for name, size in sizes.items())}")
    return (subprocess.list2cmdline if platform.system() == "Windows" else shlex.join)(["trtexec", *flags])


def stepwise_text(run: Stepwise) -> str:
    error = f"error {figure_text(run.error)}"
    if run.top1_agreement is not None:
        agreement, divergence = share_text(run.top1_agreement), figure_text(run.kl_divergence)
        return f"{run.steps} decoded tokens: {error}, top-1 agreement {agreement}, KL divergence {divergence}"
    (given, returned), *others = run.states.items()
    more = f" and {len(others)} more" if others else ""
    return f"{run.steps:,} steps with {returned} fed back to {given}{more}: {error}"


def summary(report: Report | FolderReport) -> str:
    if isinstance(report, FolderReport):
        picture = [f"{report.verdict.upper()} as a pipeline. {report.together.finding}"] if report.together else []
        return "\n\n".join([*picture, *(f"{printable(name)}\n{summary(each)}" for name, each in report.graphs.items())])
    four_bits = [quantisation_text(report.quantisation)] if report.quantisation else []
    lines = [headline(report), *four_bits, *report.failures, f"Next: {next_step(report)}", ""]
    return "\n".join([*map(printable, lines), labelled(_rows(report))])


def _rows(report: Report) -> Iterator[tuple[str, list[str]]]:
    yield "Model", [f"{report.source} -> {report.output or 'nothing written'}"]
    ratio = f"{report.bytes_after / max(report.bytes_before, 1) * 100:.1f} %"
    yield "Size", [f"{size_text(report.bytes_before)} -> {size_text(report.bytes_after)} ({ratio})"]
    widened = (
        f" ({share_text(report.widened_weight_share)} widened at load)" if report.widened_weight_share >= 1e-3 else ""
    )
    weights, work = share_text(report.fp16_weight_share), share_text(report.fp16_flop_share)
    work = f"an estimated {work}" if report.is_flop_share_estimated else work
    yield (
        f"In {report.half_label}",
        [f"{weights} of weights{widened}, {work} of matrix work; {report.casts_added} casts added"],
    )
    if report.quantised_flop_share:
        yield "Quantised", [f"{share_text(report.quantised_flop_share)} of matrix work has quantised weights or inputs"]
    memory = "memory" if report.target == "arm64" else "GPU memory"
    if report.loaded_weight_bytes:
        yield "Once loaded", [f"the weights take {size_text(report.loaded_weight_bytes)} of {memory}"]
    yield "Error", _errors(report)
    if report.outputs:
        yield "Unseen rows", [later_traffic(report)]
    yield "Checked span", _spans(report.spans)
    yield "Step by step", [stepwise_text(run) for run in report.stepwise]
    yield "Not checked", _shortened([f"{each.name}: {each.reason}" for each in report.dropped], "; --report lists all")
    yield "Excused", _excused(report.excused)
    yield "Kept in fp32", _kept(report.kept_fp32)
    if report.rescaled:
        yield "Rescaled", [f"{len(report.rescaled)} products, by powers of two, to stay in {report.half_label}"]
    if report.split_flop_share:
        count = f"{len(report.split_products)} " if report.split_products else ""
        added = f"{rounded_up(report.split_flop_share * 100):.3g} %"
        yield "Split", [f"{count}fp32 products, to keep their digits under TF32; that adds {added} to the matrix work"]
    if report.partial_sums:
        most = max(report.partial_sums.values())
        yield "In parts", [f"{len(report.partial_sums)} long sums, each in up to {most} parts that are added in fp32"]
    if report.fusions:
        yield "Fused", [", ".join(f"{count} {name}" for name, count in report.fusions.items())]
    declined = Counter((each.fusion, each.reason) for each in report.declined)
    yield "Not fused", [f"{count} x {kind}: {why}" for (kind, why), count in declined.most_common(_OUTPUTS)]
    if report.repair_runs:
        yield "Repair", [f"{report.repair_runs} run{'s' * (report.repair_runs != 1)}"]
    if report.cpu_nodes:
        yield "On the CPU", [f"{len(report.cpu_nodes)} nodes, such as {report.cpu_nodes[0]}"]
    if report.method == "runner":
        yield "Runtime", [report.config["runner"]]
    elif report.method:
        yield "Runtime", [f"onnxruntime {report.runtime['version']} on {report.runtime['device']}"]
    if report.serving:
        options = report.serving.provider_options
        more = f", and give the CUDA provider the options {json.dumps(options)}" if options else ""
        yield "To serve it", [f"use onnxruntime {report.serving.oldest_onnxruntime} or later{more}"]
    if report.engine:
        yield "TensorRT", _engine(report, report.engine)
    yield "Notes", report.notes
    yield "Warnings", report.warnings


def _errors(report: Report) -> list[str]:
    ranked = sorted(report.outputs.items(), key=lambda item: (item[1].passed, -item[1].relative_l2))
    lines = []
    for name, found in ranked[:_OUTPUTS]:
        limit = f"tolerance {found.tolerance:.1e}" if found.tolerance is not None else found.reason or "own function"
        error = figure_text(found.relative_l2)
        if not found.passed and found.tolerance is not None and found.relative_l2 <= found.tolerance:
            lines.append(f"{name}: FAILED, since {found.reason}. Its relative error on the samples is {error}")
        else:
            lines.append(f"{name}: {error} ({limit}){'' if found.passed else ' FAILED'}")
    if rest := ranked[_OUTPUTS:]:
        lines.append(f"{len(rest)} more outputs, at most {figure_text(max(found.relative_l2 for _, found in rest))}")
    return lines


def _engine(report: Report, engine: Engine) -> list[str]:
    if engine.built_with:
        ran = "It was run on the GPU." if report.method == "tensorrt" else "It was not run."
        done = f"A strongly typed engine was built with {engine.built_with}. {ran}"
    else:
        done = "No engine was built. With the tensorrt extra, one is built as part of the check."
    return [done, trtexec_line(engine, report.output, report.config.get("tf32", True))] if report.output else [done]


def _spans(spans: dict[str, str]) -> list[str]:
    return _shortened([f"{name}: {span}" for name, span in spans.items()], " inputs")


def _shortened(lines: list[str], after_more: str) -> list[str]:
    return lines if len(lines) <= _OUTPUTS else [*lines[:_OUTPUTS], f"{len(lines) - _OUTPUTS} more{after_more}"]


def _excused(excused: list[Excuse]) -> list[str]:
    """A line for each kind that makes up more than a little of some output, with its largest share."""
    by_kind: dict[str, list[Excuse]] = {}
    for each in sorted(excused, key=lambda each: -each.count / each.total):
        if each.count > _A_LITTLE * each.total:
            by_kind.setdefault(each.kind, []).append(each)
    lines = []
    for first, *others in by_kind.values():
        more = f", and in {len(others)} more" if others else ""
        lines.append(f"{first.kind}: {first.count:,} of {first.total:,} in {first.where}{more}; {first.reason}")
    return lines


def _kept(nodes: list[KeptNode]) -> list[str]:
    groups: dict[str, list[KeptNode]] = {}
    for node in nodes:
        groups.setdefault(node.rule, []).append(node)
    ranked = sorted(groups.values(), key=lambda group: -len(group))
    lines = []
    for group in ranked[:_GROUPS]:
        ops = [op for op, _ in Counter(node.op for node in group).most_common()]
        named = ", ".join(ops[:3]) + ", ..." * (len(ops) > 3)
        example = "e.g. " * (len({node.reason for node in group}) > 1)
        lines.append(f"{len(group)} x {named}: {example}{group[0].reason}")
    if rest := ranked[_GROUPS:]:
        lines.append(f"{sum(map(len, rest))} more nodes; --report lists all")
    return lines or ["nothing"]
