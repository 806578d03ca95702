"""How much memory this process may count on."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def available_bytes() -> int:
    """The least of what the machine has free, a container's limit, and this process's own limits."""
    import psutil

    return min(psutil.virtual_memory().available, *_container_limits(), *_process_limits(), sys.maxsize)


def installed_bytes() -> int:
    import psutil

    return psutil.virtual_memory().total


def _container_limits() -> Iterator[int]:
    """Linux keeps them in the process's control group, and in each group above it."""
    groups = [Path()]
    with suppress(OSError):
        groups += [Path(line.split(":", 2)[2].lstrip("/")) for line in Path("/proc/self/cgroup").read_text().split()]
    for group in {each for own in groups for each in (own, *own.parents)}:
        for file in (_CGROUPS / group / "memory.max", _CGROUPS / "memory" / group / "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # A group without a limit says "max".
                yield int(file.read_text())


def _process_limits() -> Iterator[int]:
    if sys.platform != "win32":
        import resource

        limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS))
        yield from (limit for limit in limits if limit != resource.RLIM_INFINITY)
