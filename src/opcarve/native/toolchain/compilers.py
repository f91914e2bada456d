"""Find a C compiler, choose the CPU, and turn a folder's sources into libraries."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from opcarve.common import extras
from opcarve.errors import InputError
from opcarve.native.toolchain import bare_metal as boards
from opcarve.native.toolchain.targets import HOST, TARGETS, Target, kernel_units

KERNEL_FLAGS = ("-O2", "-fno-fast-math", "-fwrapv", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math")
"""Integers wrap and floats round as in eager. In CMake these come after a parent project's flags, and undo them."""
SMALL_KERNEL_FLAGS = (*KERNEL_FLAGS, "-fno-unroll-loops", "-fno-tree-vectorize")
_COMMON_FLAGS = ("-std=c11", "-ffunction-sections", "-fdata-sections", "-g0")
_NO_ROOM = re.compile(
    r"No ?space ?left( on device)?|Disk ?quota( exceeded)?|File (too large|size limit exceeded)", re.IGNORECASE
)
"""As the C library words it, and as zig does."""
_WASM_EXPORTS = (
    "open_memory",
    "run_buffers",
    "run_entry",
    "set_size",
    "output_shape",
    "reset",
    "seed",
    "last_error",
    "status_text",
    "identity",
)


def cpu_flags(cpu: str, zig: bool = False) -> tuple[str, ...]:
    if cpu.startswith("x86-64"):
        return (f"-march={cpu.replace('-', '_') if zig else cpu}",)
    return ("-msimd128",) if cpu == "simd128" else ()


@cache
def _packing_flags(compiler: tuple[str, ...]) -> tuple[str, ...]:
    """GNU ld pads a library's code to whole pages at both ends. Some linkers that do not pad refuse the flag."""
    offered = subprocess.run([*compiler, "-Wl,--help"], capture_output=True, check=False).stdout
    return ("-Wl,-z,noseparate-code",) if b"noseparate-code" in offered else ()


@dataclass(frozen=True)
class Toolchain:
    compiler: tuple[str, ...]
    archiver: tuple[str, ...]
    target: Target = HOST

    def _run(self, folder: Path, command: tuple[str, ...], *arguments: str) -> None:
        try:
            done = subprocess.run(
                [*command, *arguments], cwd=folder, capture_output=True, text=True, errors="replace", check=False
            )
        except OSError as error:
            raise InputError(f"cannot run {command[0]}: {error.strerror}; set CC to a working C compiler") from error
        if done.returncode and (full := _NO_ROOM.search(done.stderr)):
            places = f"{folder.parent}, and in {tempfile.gettempdir()} (TMPDIR)"
            raise InputError(f"the C compiler cannot write its files: {full[0]}; free some space in {places}")
        if done.returncode:
            lines = done.stderr.splitlines()
            cause = next(
                (line for line in lines if "error" in line), lines[-1] if lines else f"exit code {done.returncode}"
            )
            remedy = (
                "check the free space in zig's cache, or reinstall ziglang"
                if self.target.triple
                else "set CC to GCC 11, Clang 14 or a later one"
            )
            raise InputError(f"{shlex.join(command)} failed: {cause.strip()}; {remedy}")

    def _cc(self, folder: Path, *arguments: str, static: bool = False) -> None:
        triple = self.target.static_triple if static else self.target.triple
        self._run(folder, self.compiler, *(("-target", triple) if triple else ()), *arguments)

    def _compile_unit(self, folder: Path, source: str, out: str, flags: Sequence[str], static: bool = False) -> None:
        self._cc(folder, *_COMMON_FLAGS, *self.target.compile_flags, *flags, "-c", source, "-o", out, static=static)

    def _link(self, folder: Path, out: str, *arguments: str, strip: bool = True, static: bool = False) -> None:
        # zig takes its C library and its checks at run time from the level of optimisation that it links with.
        flags = "-O2", *(("-s",) if strip else ()), *self.target.link_flags
        self._cc(folder, *arguments, *flags, "-o", out, static=static)

    def _library_flags(self, name: str) -> tuple[str, ...]:
        library = self.target.library(name)
        if self.target.system == "wasm":
            exported = "aligned_alloc", "free", *(f"{name}_{suffix}" for suffix in _WASM_EXPORTS)
            return "-mexec-model=reactor", *(f"-Wl,--export={symbol}" for symbol in exported)
        naming = {
            "macos": f"-Wl,-install_name,@rpath/{library}",
            "windows": f"-Wl,--out-implib,{name}.lib",
        }
        packing = () if self.target.triple else _packing_flags(self.compiler)
        return "-shared", naming.get(self.target.system, f"-Wl,-soname,{library}"), *packing

    def _compile_for_board(self, folder: Path, name: str) -> int:
        units = {name: ("-Os",), f"{name}_kernels": SMALL_KERNEL_FLAGS, f"{name}_weights": ("-Os",)}
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda unit: self._compile_unit(folder, f"{unit}.c", f"{unit}.o", units[unit]), units))
        objects = [folder / f"{unit}.o" for unit in units]
        self._run(folder, self.archiver, "rcs", self.target.library(name), *(each.name for each in objects))
        code_bytes = boards.flash_bytes(objects[:-1])
        for each in objects:
            each.unlink()
        return code_bytes

    def link_for_emulator(self, folder: Path, name: str, main: Path) -> Path:
        """A program for QEMU's board, beside `main`, which defines `start` and the section `.vectors`."""
        assert self.target.microcontroller
        script, program = main.with_suffix(".ld"), main.with_suffix(".elf")
        script.write_text(boards.linker_script(self.target.microcontroller), encoding="utf-8")
        self._compile_unit(folder, str(main), str(main.with_suffix(".o")), ("-Os", "-iquote", "."))
        # The other cores run the Cortex-M4's code too, so zig compiles one C library for all three.
        oldest = TARGETS["cortex-m4"].compile_flags[0]
        inputs = str(main.with_suffix(".o")), self.target.library(name), "-T", str(script)
        self._link(folder, str(program), oldest, "-static", "-Wl,-e,start,--gc-sections", *inputs)
        return program

    def compile(self, folder: Path, name: str, cpu: str, *, library_only: bool = False, symbols: str = "") -> int:
        """Make the target's library, and unless `library_only` the rest. Returns the bytes of its code.

        `symbols` names an unstripped twin.
        """
        if self.target.microcontroller:
            return self._compile_for_board(folder, name)
        zig = any(Path(word).name.startswith("zig") for word in self.compiler)
        baseline = cpu_flags("x86-64" if cpu.startswith("x86-64") else cpu, zig)
        units = {
            f"{name}_kernels{suffix}": (*KERNEL_FLAGS, *cpu_flags(level, zig))
            for level, suffix in kernel_units(cpu).items()
        }
        units[name] = "-Os", *baseline
        objects = [f"{unit}.o" for unit in units]
        runner = None if library_only else self.target.runner(name)
        if runner and not self.target.static:
            units[f"{name}_run"] = "-Os", *baseline
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda unit: self._compile_unit(folder, f"{unit}.c", f"{unit}.o", units[unit]), units))
        self._link(folder, self.target.library(name), *self._library_flags(name), *objects)
        if symbols:
            self._link(folder, symbols, *self._library_flags(name), *objects, strip=False)
        if runner:
            self._run(folder, self.archiver, "rcs", f"lib{name}.a", *objects)
            if self.target.static:
                self.link_static(folder, name, f"{name}_run.c", runner)
            else:
                self._link(folder, runner, f"{name}_run.o", *objects)
        for unit in units:
            (folder / f"{unit}.o").unlink()
        return (folder / self.target.library(name)).stat().st_size

    def link_static(self, folder: Path, name: str, main: str, out: str) -> None:
        """A Linux program that needs no C library. Its kernels are the very objects of libNAME.a."""
        objects = f"{out}.main.o", f"{out}.runtime.o"
        self._compile_unit(folder, main, objects[0], ("-Os", "-iquote", "."), static=True)
        self._compile_unit(folder, f"{name}.c", objects[1], ("-Os",), static=True)
        self._link(folder, out, "-static", *objects, f"lib{name}.a", static=True)
        for each in objects:
            (folder / each).unlink()


def find_toolchain(target: Target = HOST) -> Toolchain:
    """For this machine $CC, else the system's compiler, else zig from the `cross` extra. For any other, zig."""
    zig = (sys.executable, "-m", "ziglang")
    if target.triple:
        extras.require("cross", "--static" if target.static else f"--target {target.name}")
        return Toolchain((*zig, "cc"), (*zig, "ar"), target)
    if chosen := shlex.split(os.environ.get("CC", "")):
        if not (path := shutil.which(chosen[0])):
            raise InputError(f"no C compiler: CC is {chosen[0]}, which does not exist; correct or unset CC")
        compiler = str(Path(path).absolute()), *chosen[1:]
    elif system := next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None):
        compiler = (system,)
    elif extras.installed("cross"):
        return Toolchain((*zig, "cc"), (*zig, "ar"))
    else:
        raise InputError(f"no C compiler was found; install GCC or Clang, or run {extras.install_command('cross')}")
    if archiver := next(filter(None, map(shutil.which, ("ar", "llvm-ar"))), None):
        return Toolchain(compiler, (archiver,))
    if not extras.installed("cross"):
        raise InputError("the archiver `ar` was not found; install binutils")
    return Toolchain(compiler, (*zig, "ar"))


def program_identity(command: Sequence[str]) -> list[object]:
    """Changes when the command, or the file behind it, does. Nothing is run."""
    found = shutil.which(command[0])
    status = Path(found).stat() if found else None
    return [*command, found and os.path.realpath(found), status and (status.st_size, status.st_mtime_ns)]
