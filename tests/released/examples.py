"""Copies the examples, and the flags that the text names, out of the user docs of a release.

To record a new release, run `python -m tests.released.examples COMMIT tests/released/VERSION`.
"""

import re
import subprocess
import sys
from pathlib import Path

NOT_FOR_USERS = ("docs/architecture.md", "docs/benchmarks.md")
EXAMPLE = re.compile(r"(?:<!-- not run -->\n)?```(?:python|sh)\n.*?```\n", re.DOTALL)


def git(*arguments):
    return subprocess.check_output(["git", *arguments], encoding="utf-8")


def record(commit, folder):
    flags = set()
    for page in git("ls-tree", "-r", "--name-only", commit, "README.md", "docs").split():
        if not page.endswith(".md") or page in NOT_FOR_USERS:
            continue
        text = git("show", f"{commit}:{page}")
        flags |= set(re.findall(r"`(--[a-z0-9-]+)[` ]", text))
        if examples := EXAMPLE.findall(text):
            copy = folder / "examples" / page.removeprefix("docs/")
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text("\n".join(examples), "utf-8")
    (folder / "flags.txt").write_text("".join(f"{flag}\n" for flag in sorted(flags)))


if __name__ == "__main__":
    record(sys.argv[1], Path(sys.argv[2]))
