"""This module asks Linux for the machine's processor, cores and caches."""

import os
import platform
from contextlib import suppress
from pathlib import Path

from opcarve.native.toolchain.cpus import resolve_cpu


def processor() -> str:
    """Return the processor's model name and ISA level, or the machine's architecture if Linux gives no name."""
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text(errors="replace").splitlines():
            if line.startswith("model name"):
                return f"{line.partition(':')[2].strip()} ({resolve_cpu('native')})"
    return platform.machine()


def usable_cores() -> int:
    """Return the number of cores in the process's affinity, capped by a container's CPU quota."""
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # Without a quota, the file is missing or begins with "max".
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, max(quota // period, 1))
    return cores


def largest_cache_bytes() -> int:
    """Return the size of the first core's largest cache, or 0 if Linux does not list its caches."""
    sizes = []
    for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        with suppress(OSError, ValueError):
            sizes.append(1024 * int(path.read_text().strip().removesuffix("K")))
    return max(sizes, default=0)
