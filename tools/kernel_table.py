"""Regenerate a table of a provider's half-precision kernels from the installed onnxruntime.

    python tools/kernel_table.py CUDA float16 > onnx_fp16/targets/cuda/kernels-float16.json
    python tools/kernel_table.py CUDA bfloat16 > onnx_fp16/targets/cuda/kernels-bfloat16.json
    python tools/kernel_table.py CPU float16 > onnx_fp16/targets/arm64/kernels.json

Listing CUDA's kernels crashes the process unless the libraries of both CUDA and TensorRT load, which is
why the product ships a table. The stand-ins in tests/stand_ins will do. The last line is for an ARM64 machine, or for
the emulated one of tests/runtimes.
"""

import json
import sys
from collections import defaultdict

import onnxruntime
from onnxruntime.capi import _pybind_state

OPEN_ENDED = 2**31 - 1


def half_variables(provider: str, half: str) -> dict[str, dict[int, list[str]]]:
    """For each operator, from each opset that changes it, the type variables a kernel takes in the half type."""
    kernels = defaultdict(list)
    for kernel in _pybind_state.get_all_opkernel_def():
        if kernel.provider == f"{provider}ExecutionProvider" and kernel.domain in ("", "com.microsoft"):
            kernels[kernel.domain, kernel.op_name].append(kernel)
    table: dict[str, dict[int, list[str]]] = defaultdict(dict)
    for schema in sorted(_pybind_state.get_all_operator_schema(), key=lambda schema: schema.since_version):
        options = [
            sorted(name for name, types in kernel.type_constraints.items() if f"tensor({half})" in types)
            for kernel in kernels[schema.domain, schema.name]
            if serves(*kernel.version_range, schema.since_version)
        ]
        variables = max(options, key=lambda names: (len(names), names), default=[])
        versions = table[f"{schema.domain}.{schema.name}".lstrip(".")]
        if variables != next(reversed(versions.values()), []):
            versions[schema.since_version] = variables
    return table


def serves(first: int, last: int, version: int) -> bool:
    """An open-ended kernel serves only the revision of the operator that it was written for."""
    return version == first if last == OPEN_ENDED else first <= version <= last


def main() -> None:
    rows = [
        f"  {json.dumps(op)}: {json.dumps(versions)}"
        for op, versions in sorted(half_variables(*sys.argv[1:]).items())
        if versions
    ]
    print(f'{{"onnxruntime": "{onnxruntime.__version__}", "operators": {{\n' + ",\n".join(rows) + "\n}}")


if __name__ == "__main__":
    main()
