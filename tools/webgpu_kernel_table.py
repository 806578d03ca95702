"""Regenerate the table of WebGPU's fp16 kernels from the installed plugin.

    python tools/webgpu_kernel_table.py > onnx_fp16/targets/webgpu/kernels.json

The plugin does not list its kernels. So a model of one fp16 node is loaded for each revision of each operator, to
see where onnxruntime puts it. That needs a WebGPU device; Mesa's lavapipe will do.
"""

import importlib.metadata
import json
import os
from collections import defaultdict

import onnx
import onnxruntime
import onnxruntime_ep_webgpu as plugin
from onnx import TensorProto, helper
from onnxruntime.capi import _pybind_state

from onnx_fp16.graph import types

HALF = "tensor(float16)"
OTHER_TYPES = ("tensor(float)", "tensor(int64)", "tensor(bool)", "tensor(uint8)", "tensor(int32)")
FIRST_OPSET = 7
ATTRIBUTES = {
    "kernel_shape": [1, 1],
    "equation": "ij,jk->ik",
    "to": TensorProto.FLOAT16,
    "bits": 4,
    "block_size": 32,
    "axes": [0],
    "starts": [0],
    "ends": [1],
    "pads": [0, 0],
    "scales": [1.0, 1.0],
}
"""Values for required attributes. Any other is given 1."""


def one_node(schema, in_half: list[str]) -> onnx.ModelProto:
    def declared(formal, name: str) -> onnx.ValueInfoProto:
        wanted = [HALF] if formal.typeStr in in_half else OTHER_TYPES
        return helper.make_value_info(name, types.parse(next(each for each in wanted if each in formal.types)))

    inputs = [declared(formal, f"in{at}") for at, formal in enumerate(schema.inputs[: max(schema.min_input, 1)])]
    if schema.name == "Resize" and len(inputs) == 1:  # Its scales became optional, but it needs them or sizes.
        inputs = [declared(formal, f"in{at}") for at, formal in enumerate(schema.inputs[:3])]
    outputs = [helper.make_empty_tensor_value_info(f"out{at}") for at in range(max(schema.min_output, 1))]
    attributes = {name: ATTRIBUTES.get(name, 1) for name, each in schema.attributes.items() if each.required}
    if "hidden_size" in schema.attributes:
        attributes["hidden_size"] = 1
    if "num_outputs" in schema.attributes:
        attributes["num_outputs"] = 1
    if schema.name == "ConstantOfShape":
        attributes["value"] = helper.make_tensor("one", TensorProto.FLOAT16, [1], [1])
    names = ([value.name for value in values] for values in (inputs, outputs))
    node = helper.make_node(schema.name, *names, "probed", domain=schema.domain, **attributes)
    imports = {"": 18, schema.domain: schema.since_version if schema.domain else max(schema.since_version, FIRST_OPSET)}
    opsets = [helper.make_opsetid(*entry) for entry in imports.items()]
    return helper.make_model(helper.make_graph([node], "probe", inputs, outputs), opset_imports=opsets, ir_version=10)


def runs_on_webgpu(schema, in_half: list[str]) -> bool:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == plugin.get_ep_name()]
    options.add_provider_for_devices(devices[:1], {})
    try:
        session = onnxruntime.InferenceSession(
            one_node(schema, in_half).SerializeToString(), options, enable_fallback=0
        )
    except Exception:  # No provider has it, or it takes no tensors.
        return False
    parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name == plugin.get_ep_name()]
    return any(node.name == "probed" for part in parts for node in part.get_nodes())


def half_variables(schema) -> list[str]:
    """All the type variables that can be fp16 if the kernel takes that, or else the first alone."""
    formals = (*schema.inputs, *schema.outputs)
    variables = list(dict.fromkeys(formal.typeStr for formal in formals if HALF in formal.types))
    return next((sorted(some) for some in (variables, variables[:1]) if some and runs_on_webgpu(schema, some)), [])


def main() -> None:
    os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    onnxruntime.set_default_logger_severity(4)
    onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    table: dict[str, dict[int, list[str]]] = defaultdict(dict)
    for schema in sorted(_pybind_state.get_all_operator_schema(), key=lambda schema: schema.since_version):
        if schema.domain in ("", "com.microsoft"):
            versions, variables = table[f"{schema.domain}.{schema.name}".lstrip(".")], half_variables(schema)
            if variables != next(reversed(versions.values()), []):
                versions[schema.since_version] = variables
    rows = [f"  {json.dumps(op)}: {json.dumps(versions)}" for op, versions in sorted(table.items()) if versions]
    version = importlib.metadata.version("onnxruntime-ep-webgpu")
    print(f'{{"onnxruntime-ep-webgpu": "{version}", "operators": {{\n' + ",\n".join(rows) + "\n}}")


if __name__ == "__main__":
    main()
