"""This module measures the machine's peak arithmetic and bandwidth, which no runtime can pass."""

import ctypes
import shutil
from dataclasses import replace
from enum import IntEnum
from pathlib import Path

from opcarve.benchmarking.machine import largest_cache_bytes
from opcarve.common.records.bench import Roofline, Work
from opcarve.errors import InputError
from opcarve.native import headers
from opcarve.native.toolchain.compilers import find_toolchain
from opcarve.native.toolchain.cpus import resolve_cpu

_MIN_UNCACHED_BYTES = 256 << 20
_MAX_UNCACHED_BYTES = 1 << 30


class _Arithmetic(IntEnum):
    """This mirrors `roofline_arithmetic` in roofline.h."""

    FLOAT32 = 0
    BFLOAT16 = 1
    INT8 = 2


_MULTIPLIES_IN = {
    "float32": _Arithmetic.FLOAT32,
    "float16": _Arithmetic.FLOAT32,
    "bfloat16": _Arithmetic.BFLOAT16,
    "int8": _Arithmetic.INT8,
    "int4": _Arithmetic.INT8,
}
_BITS = {"float32": 32, "float16": 16, "bfloat16": 16, "int8": 8, "int4": 4}


def _uncached_bytes() -> int:
    """Return a size so large that reading it again and again measures the memory, and not a cache."""
    return min(max(4 * largest_cache_bytes(), _MIN_UNCACHED_BYTES), _MAX_UNCACHED_BYTES)


def floor_ms(work: Work, rates: Roofline, precision: str = "float32") -> float | None:
    """Return the least time that the work can take, or None if its FLOPs are unknown.

    In a reduced precision, all of the work is taken to be in that arithmetic, and all of its data in that format.
    """
    if work.flops is None:
        return None
    peak_gflops = rates.peak_gflops
    if precision != "float32" and rates.precision_peak_gflops:
        peak_gflops = rates.precision_peak_gflops
    bytes_moved = work.bytes * _BITS[precision] / _BITS["float32"]
    nanoseconds = max(work.flops / peak_gflops, bytes_moved / rates.working_set_gb_per_s)
    return nanoseconds / 1e6


class RooflineProbe:
    """A probe holds loops that multiply and that read, compiled in `folder` for this machine's widest vectors."""

    def __init__(self, folder: Path) -> None:
        shutil.copytree(Path(__file__).parent / "csrc", folder, dirs_exist_ok=True)
        for header in headers.paths().values():
            shutil.copy(header, folder)
        find_toolchain().compile(folder, "roofline", resolve_cpu("native"), library_only=True)
        library = ctypes.CDLL(str(folder / "libroofline.so"))
        self._flops_per_second = library.roofline_flops_per_second
        self._flops_per_second.argtypes = [ctypes.c_int, ctypes.c_int]
        self._flops_per_second.restype = ctypes.c_double
        self._bytes_per_second = library.roofline_bytes_per_second
        self._bytes_per_second.argtypes = [ctypes.c_int, ctypes.c_int64]
        self._bytes_per_second.restype = ctypes.c_double

    def peak_gflops(self, threads: int, precision: str = "float32") -> float:
        """Return the billions of operations a second of the instructions that a precision multiplies with."""
        return float(self._flops_per_second(threads, _MULTIPLIES_IN[precision])) / 1e9

    def read_gb_per_s(self, threads: int, size: int) -> float:
        """Return the rate of reading `size` bytes again and again."""
        return float(self._bytes_per_second(threads, min(size, _uncached_bytes()))) / 1e9

    def roofline(
        self, work: Work, threads: int, precision: str = "float32", earlier: Roofline | None = None
    ) -> Roofline:
        """Measure the machine's limits for this work.

        Each rate is at least that of the `earlier` measurement, since a shared machine's noise can only lower it.
        """
        peak = self.peak_gflops(threads)
        memory = self.read_gb_per_s(threads, _uncached_bytes())
        working_set = self.read_gb_per_s(threads, work.bytes) if work.bytes < _uncached_bytes() else memory
        if not (peak and memory and working_set):
            raise InputError(f"cannot start {threads} threads with their memory; give a smaller --threads")
        precision_peak = None if precision == "float32" else self.peak_gflops(threads, precision)
        if earlier:
            peak = max(peak, earlier.peak_gflops)
            memory = max(memory, earlier.memory_gb_per_s)
            working_set = max(working_set, earlier.working_set_gb_per_s)
            if precision_peak:
                precision_peak = max(precision_peak, earlier.precision_peak_gflops or 0)
        rates = Roofline(peak, memory, working_set, floor_ms=None, precision_peak_gflops=precision_peak)
        return replace(rates, floor_ms=floor_ms(work, rates))
