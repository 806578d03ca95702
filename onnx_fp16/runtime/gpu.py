"""Names the GPU that CUDA uses."""

from __future__ import annotations

import os
import shutil
import subprocess


def nvidia_gpu() -> str | None:
    """The name of CUDA's device 0. None if the driver lists no GPU, or `CUDA_VISIBLE_DEVICES` hides them all.

    nvidia-smi lists GPUs by their place on the bus, but CUDA by default puts the fastest first. Where that leaves it
    open which of several kinds is meant, all are named.
    """
    cards = _listed_cards()
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    if wanted.startswith("GPU-"):
        return next((name for name, uuid in cards if uuid.startswith(wanted)), None)
    is_slice = wanted.startswith("MIG-")
    if not cards or not (is_slice or (wanted.isdecimal() and int(wanted) < len(cards))):
        return None
    if not is_slice and os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        return cards[int(wanted)][0]
    return " or ".join(dict.fromkeys(name for name, _ in cards))


def _listed_cards() -> list[tuple[str, str]]:
    """The name and the UUID of each."""
    program = shutil.which("nvidia-smi")
    if not program:
        return []
    try:
        command = [program, "--query-gpu=name,uuid", "--format=csv,noheader"]
        listing = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    rows = (line.partition(",") for line in listing.splitlines() if line.strip())
    return [(name.strip(), uuid.strip()) for name, _, uuid in rows]
