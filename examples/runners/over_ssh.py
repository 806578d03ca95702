"""A runner that does the work of on_onnxruntime.py on another machine, which needs a POSIX shell, tar and Python.

onnx-fp16 optimize model.onnx -o out.onnx --runner "python over_ssh.py me@gpu-box --provider CUDAExecutionProvider"
"""

import argparse
import shlex
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

RUNNER = Path(__file__).with_name("on_onnxruntime.py")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("host")
    parser.add_argument("--python", default="python3", help="The interpreter over there.")
    arguments, options = parser.parse_known_args(sys.argv[1:-3])
    model, feeds, outputs = map(Path, sys.argv[-3:])

    run = shlex.join([arguments.python, RUNNER.name, *options, f"model/{model.name}", "feeds", "outputs"])
    script = f"""set -e; work=$(mktemp -d); trap 'rm -rf "$work"' EXIT; cd "$work"
        tar xf -; mkdir outputs; {run} >&2; tar cf - outputs"""
    with tempfile.TemporaryFile() as sent, tempfile.TemporaryFile() as received:
        with tarfile.open(fileobj=sent, mode="w", dereference=True) as archive:
            archive.add(model.parent, "model")  # That folder holds the model's files, and nothing else.
            archive.add(feeds, "feeds")
            archive.add(RUNNER, RUNNER.name)
        sent.seek(0)
        command = ["ssh", "--", arguments.host, shlex.join(["sh", "-c", script])]
        if status := subprocess.run(command, stdin=sent, stdout=received).returncode:
            return status
        received.seek(0)
        with tarfile.open(fileobj=received) as archive:
            for feed in feeds.iterdir():
                (outputs / feed.name).write_bytes(archive.extractfile(f"outputs/{feed.name}").read())
    return 0


if __name__ == "__main__":
    sys.exit(main())
