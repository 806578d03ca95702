"""The environment of the processes that are our own. That of a program which imports this package is left as it is."""

import os
import sys

NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
"""Merely importing onnxruntime otherwise stores a lasting device id, and starts a queue of events to upload."""


def for_a_child() -> dict[str, str]:
    """For a Python process that is to find the same packages as this one."""
    search_path = os.pathsep.join(entry for entry in sys.path if entry and isinstance(entry, str))
    return {**os.environ, **NO_TELEMETRY, "PYTHONPATH": search_path, "OPENBLAS_NUM_THREADS": "1"}
