"""Runs each operator in fp16 on a real runtime and in its target's simulation, and measures both against fp32.

python -m tests.runtimes.sweep [RUNTIME...]     # Prints the table of docs/benchmarks.md.
"""

import math
import sys
from typing import NamedTuple

import numpy as np
from onnx import compose, numpy_helper

from onnx_fp16.graph import edit
from onnx_fp16.graph.flow import Flow
from onnx_fp16.precision.facts import Facts
from onnx_fp16.simulation.rounding import simulate
from onnx_fp16.targets import target_for
from onnx_fp16.targets.half import FLOAT16
from tests.kit import normal, parse, run
from tests.runtimes import commands
from tests.runtimes.operators import CASES, INPUTS, OPSETS, WRONG_IN_FP32_TOO

_USUAL_OPSET = 21
_HARMLESS, _FAILING = 2e-3, 3e-2
_CHANCE = 2.5  # Another order of the same roundings can change an error by this factor.


class Result(NamedTuple):
    case: str
    inputs: str
    simulated: float
    real: float

    @property
    def is_foreseen(self):
        """Whether the simulation shows the real error, or one so large that the node would not stay in fp16."""
        return self.real <= max(_CHANCE * self.simulated, _HARMLESS) or self.simulated > _FAILING


def model_of(case, dtype):
    nodes, shapes, stored = CASES[case]
    kind = "float16" if dtype == np.float16 else "float"
    inputs = ", ".join(f"{kind}{list(shape)} {name}" for name, shape in zip("abc", shapes, strict=False))
    model = parse(f"({inputs}) => (y) {{ {nodes} }}", OPSETS.get(case, _USUAL_OPSET), 10, ["com.microsoft"])
    model.graph.output[0].type.tensor_type.elem_type = model.graph.input[0].type.tensor_type.elem_type
    for name, values in stored.items():
        if any(name in node.input for node in model.graph.node):
            array = np.asarray(values)
            if array.dtype.kind == "f":
                array = array.astype(np.float16).astype(np.float32 if name == "scales" else dtype)
            model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def feeds_of(case):
    noises = {name: normal(*shape, seed=ord(name)) for name, shape in zip("abc", CASES[case][1], strict=False)}
    return [{name: make(noise).astype(np.float16) for name, noise in noises.items()} for make in INPUTS.values()]


def can_run(case, target):
    """Whether the target has a kernel, and a file that uses it can pass."""
    flow = Flow(model_of(case, np.float16))
    facts = Facts(flow, target)
    return all(
        target.half_kernel(step.op, step.signature.version) and not facts.kernel_fault(step) for step in flow.steps
    )


def sweep(runtime, cases=CASES):
    target = target_for(commands.TARGETS[runtime], "float16")
    cases = [case for case in cases if can_run(case, target) and runtime not in WRONG_IN_FP32_TOO.get(case, ())]
    real = {}
    for opset in {OPSETS.get(case, _USUAL_OPSET) for case in cases}:
        real |= _run_together(runtime, [case for case in cases if OPSETS.get(case, _USUAL_OPSET) == opset])
    for case in cases:
        simulation = simulate(model_of(case, np.float16), target)
        for inputs, feed, actual in zip(INPUTS, feeds_of(case), real[case], strict=True):
            expected = run(model_of(case, np.float32), {name: each.astype(np.float32) for name, each in feed.items()})[
                0
            ]
            yield Result(case, inputs, _error(expected, run(simulation, feed)[0]), _error(expected, actual))


def _run_together(runtime, cases):
    """A runtime is slow to start, so all cases go into one graph. If that does not run, its halves are tried."""
    models = [compose.add_prefix(model_of(case, np.float16), f"n{at}_") for at, case in enumerate(cases)]
    whole, feeds = edit.copy(models[0]), [{} for _ in INPUTS]
    for model in models[1:]:
        whole.graph.MergeFrom(model.graph)
    for at, case in enumerate(cases):
        for feed, own in zip(feeds, feeds_of(case), strict=True):
            feed |= {f"n{at}_{name}": array for name, array in own.items()}
    target_for(commands.TARGETS[runtime], "float16").guard_against_rewrites(whole, FLOAT16)
    try:
        outputs = commands.run(runtime, whole, feeds)
    except RuntimeError as error:
        if len(cases) == 1:
            print(f"{cases[0]} does not run on {runtime}: {error}", file=sys.stderr)
            return {cases[0]: [None] * len(INPUTS)}
        return _run_together(runtime, cases[: len(cases) // 2]) | _run_together(runtime, cases[len(cases) // 2 :])
    return {case: [each[f"n{at}_y"] for each in outputs] for at, case in enumerate(cases)}


def _error(expected, actual):
    """Relative, where the right answer is a number that fp16 can hold."""
    with np.errstate(all="ignore"):
        counts = np.abs(expected) < 65504
        if actual is None:
            return math.inf
        gap = np.linalg.norm(actual[counts].astype(np.float64) - expected[counts])
        error = gap / max(np.linalg.norm(expected[counts].astype(np.float64)), 1e-5 * math.sqrt(counts.sum()), 1e-30)
    return float(error) if np.isfinite(error) else math.inf


def table(runtimes):
    """For each operator that loses more than a rounding somewhere, the inputs on which the runtimes are worst."""
    results = {runtime: list(sweep(runtime)) for runtime in runtimes}
    lines = [f"| operator | inputs | {' | '.join(runtimes)} |", "|---" * (len(runtimes) + 2) + "|"]
    for case in CASES:
        own = [each for found in results.values() for each in found if each.case == case and math.isfinite(each.real)]
        worst = max(own, key=lambda each: each.real, default=None)
        if worst and worst.real > 2 * _HARMLESS:
            cells = [
                next((f"{each.simulated:.0e} / {each.real:.0e}" for each in found if each[:2] == worst[:2]), "fp32")
                for found in results.values()
            ]
            lines.append(f"| {case.replace('com.microsoft.', 'ms.')} | {worst.inputs} | {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table(sys.argv[1:] or list(commands.TARGETS)))
