"""This machine: its processor, and the measured limits that no runtime can pass."""

import ctypes
import os
import platform
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from opcarve.common.records.bench import Roofline, Work
from opcarve.errors import InputError
from opcarve.native import headers
from opcarve.native.toolchain.compilers import find_toolchain
from opcarve.native.toolchain.cpus import resolve_cpu

_LEAST_MEMORY_BYTES = 256 << 20
_MOST_MEMORY_BYTES = 1 << 30
_ARITHMETIC = {"float32": 0, "float16": 0, "bfloat16": 1, "int8": 2, "int4": 2}
"""The `roofline_arithmetic` (roofline.h) in which each precision multiplies."""
_BITS = {"float32": 32, "float16": 16, "bfloat16": 16, "int8": 8, "int4": 4}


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


class RooflineProbe:
    """Loops that multiply and that read, compiled in `folder` for the widest vectors that this machine has."""

    def __init__(self, folder: Path) -> None:
        shutil.copytree(Path(__file__).parent / "csrc", folder, dirs_exist_ok=True)
        for header in headers.paths().values():
            shutil.copy(header, folder)
        find_toolchain().compile(folder, "roofline", resolve_cpu("native"), library_only=True)
        library = ctypes.CDLL(str(folder / "libroofline.so"))
        self._flops, self._bytes = library.roofline_flops_per_second, library.roofline_bytes_per_second
        self._flops.restype, self._flops.argtypes = ctypes.c_double, [ctypes.c_int, ctypes.c_int]
        self._bytes.restype, self._bytes.argtypes = ctypes.c_double, [ctypes.c_int, ctypes.c_int64]

    def peak_gflops(self, threads: int, precision: str = "float32") -> float:
        """The operations a second, in billions, of the instructions that a precision multiplies with."""
        return float(self._flops(threads, _ARITHMETIC[precision])) / 1e9

    def read_gb_per_s(self, threads: int, size: int) -> float:
        """The rate of reading so many bytes again and again."""
        return float(self._bytes(threads, min(size, _past_the_caches()))) / 1e9

    def roofline(
        self, work: Work, threads: int, precision: str = "float32", earlier: Roofline | None = None
    ) -> Roofline:
        """Each rate is at least `earlier`'s, since a shared machine's noise only lowers it."""
        peak, memory = self.peak_gflops(threads), self.read_gb_per_s(threads, _past_the_caches())
        working_set = self.read_gb_per_s(threads, work.bytes) if work.bytes < _past_the_caches() else memory
        if not (peak and memory and working_set):
            raise InputError(f"cannot start {threads} threads with their memory; give a smaller --threads")
        narrow = None if precision == "float32" else self.peak_gflops(threads, precision)
        if earlier:
            peak, memory = max(peak, earlier.peak_gflops), max(memory, earlier.memory_gb_per_s)
            working_set = max(working_set, earlier.working_set_gb_per_s)
            narrow = narrow and max(narrow, earlier.precision_peak_gflops or 0)
        rates = Roofline(peak, memory, working_set, None, narrow)
        return replace(rates, floor_ms=floor_ms(work, rates))


def floor_ms(work: Work, rates: Roofline, precision: str = "float32") -> float | None:
    """In a narrower precision, the work is taken to be all in that arithmetic, and all its bytes that narrow."""
    if work.flops is None:
        return None
    peak = rates.peak_gflops if precision == "float32" else rates.precision_peak_gflops or rates.peak_gflops
    return max(work.flops / peak, work.bytes * _BITS[precision] / 32 / rates.working_set_gb_per_s) / 1e6
