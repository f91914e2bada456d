"""Find a C compiler, choose the CPU, and turn a folder's sources into libraries."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy

from opcarve import extras
from opcarve.errors import InputError

X86_LEVELS = ("x86-64-v2", "x86-64-v3", "x86-64-v4")
_LEVEL_FEATURES = (
    ("SSE42", "POPCNT"),
    ("AVX2", "FMA3", "F16C"),
    ("AVX512F", "AVX512BW", "AVX512CD", "AVX512DQ", "AVX512VL"),
)

KERNEL_FLAGS = ("-O2", "-fwrapv", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math")
"""Integers wrap and floats round as in eager. Nothing here changes a value, as -ffast-math would."""
_COMMON_FLAGS = (
    "-std=c11",
    "-fPIC",
    "-ffunction-sections",
    "-fdata-sections",
    "-fno-asynchronous-unwind-tables",
    "-g0",
)
_LINK_FLAGS = ("-s", "-Wl,--gc-sections", "-Wl,--as-needed", "-pthread", "-lm")


def runnable_cpus() -> tuple[str, ...]:
    """The CPUs whose code this machine runs, the best last."""
    if platform.machine() not in ("x86_64", "AMD64"):
        return (platform.machine(),)
    features = numpy._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    count = next(
        (n for n, needed in enumerate(_LEVEL_FEATURES) if not all(features.get(each) for each in needed)),
        len(X86_LEVELS),
    )
    return ("x86-64", *X86_LEVELS[:count])


def resolve_cpu(cpu: str) -> str:
    """`native` is this machine's level. A level, unlike -march=native, is something that the library can check for."""
    runnable = runnable_cpus()
    choices = ("native", *(X86_LEVELS if runnable[0] == "x86-64" else ()))
    if cpu not in choices:
        raise InputError(f"unknown --cpu {cpu!r}; choose from {', '.join(choices)}")
    return runnable[-1] if cpu == "native" else cpu


def march(cpu: str) -> str | None:
    return cpu if cpu.startswith("x86-64") else None


@dataclass(frozen=True)
class Toolchain:
    compiler: tuple[str, ...]
    archiver: tuple[str, ...]

    def _run(self, folder: Path, command: tuple[str, ...], *arguments: str) -> None:
        try:
            done = subprocess.run(
                [*command, *arguments], cwd=folder, capture_output=True, text=True, errors="replace", check=False
            )
        except OSError as error:
            raise InputError(f"cannot run {command[0]}: {error.strerror}; set CC to a working C compiler") from error
        if done.returncode:
            lines = done.stderr.splitlines()
            cause = next(
                (line for line in lines if "error" in line), lines[-1] if lines else f"exit code {done.returncode}"
            )
            raise InputError(
                f"{shlex.join(command)} failed: {cause.strip()}; set CC to GCC 11, Clang 14 or a later one"
            )

    def _cpu_flags(self, cpu: str) -> tuple[str, ...]:
        zig = any(Path(word).name.startswith("zig") for word in self.compiler)
        return (f"-march={cpu.replace('-', '_') if zig else cpu}",) if march(cpu) else ()

    def compile(self, folder: Path, name: str, cpu: str, *, library_only: bool = False, symbols: str = "") -> None:
        """Make libNAME.so, and unless `library_only` also libNAME.a and NAME_run. `symbols` names an unstripped twin."""
        baseline = self._cpu_flags("x86-64") if march(cpu) else ()
        units = {
            f"{name}_kernels": (*KERNEL_FLAGS, *self._cpu_flags(cpu)),
            name: ("-O2", *baseline),
        }
        objects = [f"{unit}.o" for unit in units]
        if not library_only:
            units[f"{name}_run"] = "-Os", *baseline

        def compile_unit(unit: str) -> None:
            self._run(folder, self.compiler, *_COMMON_FLAGS, *units[unit], "-c", f"{unit}.c", "-o", f"{unit}.o")

        with ThreadPoolExecutor(2) as pool:
            list(pool.map(compile_unit, units))
        self._run(
            folder, self.compiler, "-shared", f"-Wl,-soname,lib{name}.so", *objects, *_LINK_FLAGS, "-o", f"lib{name}.so"
        )
        if symbols:
            flags = [flag for flag in _LINK_FLAGS if flag != "-s"]
            self._run(folder, self.compiler, "-shared", f"-Wl,-soname,lib{name}.so", *objects, *flags, "-o", symbols)
        if not library_only:
            self._run(folder, self.archiver, "rcs", f"lib{name}.a", *objects)
            self._run(folder, self.compiler, f"{name}_run.o", *objects, *_LINK_FLAGS, "-o", f"{name}_run")
        for unit in units:
            (folder / f"{unit}.o").unlink()


def find_toolchain() -> Toolchain:
    """$CC, else the system's compiler, else zig from the `cross` extra."""
    zig = (sys.executable, "-m", "ziglang") if extras.installed("cross") else None
    if chosen := shlex.split(os.environ.get("CC", "")):
        if not (path := shutil.which(chosen[0])):
            raise InputError(f"no C compiler: CC is {chosen[0]}, which does not exist; correct or unset CC")
        compiler = str(Path(path).absolute()), *chosen[1:]
    elif system := next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None):
        compiler = (system,)
    elif zig:
        return Toolchain((*zig, "cc"), (*zig, "ar"))
    else:
        raise InputError(f"no C compiler was found; install GCC or Clang, or run {extras.install_command('cross')}")
    archiver = next(((path,) for path in map(shutil.which, ("ar", "llvm-ar")) if path), zig and (*zig, "ar"))
    if not archiver:
        raise InputError("the archiver `ar` was not found; install binutils")
    return Toolchain(compiler, archiver)


def program_identity(command: Sequence[str]) -> list[object]:
    """Changes when the command, or the file behind it, does. Nothing is run."""
    found = shutil.which(command[0])
    status = Path(found).stat() if found else None
    return [*command, found and os.path.realpath(found), status and (status.st_size, status.st_mtime_ns)]
