"""A script that prints the schemas of onnxruntime's own operators as one line of JSON.

`schemas.py` runs it as a process, because importing onnxruntime would start its telemetry in the caller's.
"""

import json
from typing import Any


def _formals(formals: Any) -> list[Any]:
    return [(each.name, each.typeStr if each.isHomogeneous else None, sorted(each.types)) for each in formals]


def main() -> None:
    from onnxruntime.capi import _pybind_state

    schemas = [
        {
            "domain": schema.domain,
            "name": schema.name,
            "version": schema.since_version,
            "inputs": _formals(schema.inputs),
            "outputs": _formals(schema.outputs),
            "attributes": {name: (int(each.type), each.required) for name, each in schema.attributes.items()},
        }
        for schema in _pybind_state.get_all_operator_schema()
    ]
    print(f"\n{json.dumps(schemas)}")


if __name__ == "__main__":
    main()
