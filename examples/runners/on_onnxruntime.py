"""A runner for any of onnxruntime's providers. It needs only numpy and onnxruntime.

onnx-fp16 optimize model.onnx -o out.onnx --runner "python on_onnxruntime.py --provider DmlExecutionProvider"
"""

import argparse
import os
import sys
from pathlib import Path

import numpy as np

MODEL_FAILS = 65


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--provider", default="CPUExecutionProvider")
    parser.add_argument("--option", action="append", default=[], metavar="KEY=VALUE", help="One of the provider's.")
    for name in ("model", "feeds", "outputs"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()

    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    if arguments.provider not in onnxruntime.get_available_providers():
        sys.exit(f"This onnxruntime has no {arguments.provider}, only {onnxruntime.get_available_providers()}.")
    providers = [(arguments.provider, dict(option.split("=", 1) for option in arguments.option))]
    try:
        session = onnxruntime.InferenceSession(arguments.model, providers=providers, enable_fallback=0)
    except Exception as error:  # onnxruntime's exceptions share no narrower base.
        print(error, file=sys.stderr)
        return MODEL_FAILS
    if session.get_providers()[0] != arguments.provider:  # onnxruntime only logs that it fell back to the CPU.
        sys.exit(f"{arguments.provider} did not start.")

    names = [output.name for output in session.get_outputs()]
    for file in sorted(arguments.feeds.glob("*.npz")):
        feed = dict(np.load(file))
        try:
            results = session.run(names, feed)
        except Exception as error:
            print(error, file=sys.stderr)
            return MODEL_FAILS
        arrays = [result.astype(str) if result.dtype == object else result for result in map(np.asarray, results)]
        np.savez(arguments.outputs / file.name, **dict(zip(names, arrays, strict=True)))
    return 0


if __name__ == "__main__":
    sys.exit(main())
