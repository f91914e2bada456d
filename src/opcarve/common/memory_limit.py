"""Finds the most memory that this process could get, on Linux."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")


def _cgroup_limits() -> Iterator[int]:
    """Yield the limits of this process's cgroup and its ancestors. In a container only the last may be visible."""
    for line in (_PROC / "self/cgroup").read_text(encoding="utf-8", errors="replace").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            file = Path("memory", folder, "memory.limit_in_bytes") if controllers else Path(folder, "memory.max")
            with suppress(OSError, ValueError):  # A group without a limit says "max".
                yield int((_CGROUPS / file).read_bytes())


def memory_limit() -> float:
    """Return the bytes of the machine's memory, or of a container's share, and of swap. Elsewhere there is no limit."""
    try:
        figures = dict(re.findall(r"(\w+):\s*(\d+) kB", (_PROC / "meminfo").read_text(encoding="utf-8")))
    except OSError:
        return math.inf
    memory, swap = (int(figures.get(name, 0)) << 10 for name in ("MemTotal", "SwapTotal"))
    with suppress(OSError):
        memory = min([memory, *_cgroup_limits()])
    return memory + swap
