"""This machine: its processor, and the measured limits that no runtime can pass."""

import ctypes
import os
import platform
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from opcarve import native
from opcarve.errors import InputError
from opcarve.native.toolchain.compilers import find_toolchain, resolve_cpu
from opcarve.records.bench import Roofline, Work

_LEAST_MEMORY_BYTES = 256 << 20
_MOST_MEMORY_BYTES = 1 << 30


def processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text(errors="replace").splitlines():
            if line.startswith("model name"):
                return f"{line.partition(':')[2].strip()} ({resolve_cpu('native')})"
    return platform.machine()


def usable_cores() -> int:
    """The process's affinity, capped by a container's quota."""
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, max(quota // period, 1))
    return cores


def _past_the_caches() -> int:
    sizes = [0]
    for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        with suppress(OSError, ValueError):
            sizes.append(int(path.read_text().strip().removesuffix("K")) << 10)
    return min(max(4 * max(sizes), _LEAST_MEMORY_BYTES), _MOST_MEMORY_BYTES)


class Limits:
    """Two loops, compiled in `folder` for the widest vectors that this machine has."""

    def __init__(self, folder: Path) -> None:
        for package in (Path(native.__file__).parent, Path(__file__).parent):
            shutil.copytree(package / "csrc", folder, dirs_exist_ok=True)
        find_toolchain().compile(folder, "roofline", resolve_cpu("native"), library_only=True)
        library = ctypes.CDLL(str(folder / "libroofline.so"))
        self._flops, self._bytes = library.roofline_flops_per_second, library.roofline_bytes_per_second
        self._flops.restype, self._flops.argtypes = ctypes.c_double, [ctypes.c_int]
        self._bytes.restype, self._bytes.argtypes = ctypes.c_double, [ctypes.c_int, ctypes.c_int64]

    def roofline(self, work: Work, threads: int, earlier: Roofline | None = None) -> Roofline:
        """Each rate is at least `earlier`'s, since a shared machine's noise only lowers it."""
        memory_bytes = _past_the_caches()
        peak, memory = self._flops(threads), self._bytes(threads, memory_bytes)
        working_set = self._bytes(threads, work.bytes) if work.bytes < memory_bytes else memory
        if not (peak and memory and working_set):
            raise InputError(f"cannot start {threads} threads with their memory; give a smaller --threads")
        rates = Roofline(peak / 1e9, memory / 1e9, working_set / 1e9, None)
        if earlier:
            rates = Roofline(
                max(rates.peak_gflops, earlier.peak_gflops),
                max(rates.memory_gb_per_s, earlier.memory_gb_per_s),
                max(rates.working_set_gb_per_s, earlier.working_set_gb_per_s),
                None,
            )
        return replace(rates, floor_ms=floor_ms(work, rates))


def floor_ms(work: Work, rates: Roofline) -> float | None:
    if work.flops is None:
        return None
    return max(work.flops / rates.peak_gflops, work.bytes / rates.working_set_gb_per_s) / 1e6
