"""Finds a C compiler, and runs it to turn a folder's sources into libraries."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from opcarve.common import extras
from opcarve.errors import InputError
from opcarve.native.toolchain import bare_metal, object_cache
from opcarve.native.toolchain.targets import HOST, TARGETS, Target, kernel_units

KERNEL_FLAGS = ("-O2", "-fno-fast-math", "-fwrapv", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math")
"""With these, integers wrap and floats round as in eager. In CMake they follow a parent project's, and undo them."""
MICROCONTROLLER_FLAGS = (*KERNEL_FLAGS, "-fno-unroll-loops", "-fno-tree-vectorize")
_COMMON_FLAGS = ("-std=c11", "-ffunction-sections", "-fdata-sections", "-g0")
_COMPILER_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "COMPILER_PATH", "GCC_EXEC_PREFIX", "CCC_OVERRIDE_OPTIONS")
_NO_ROOM = re.compile(
    r"No ?space ?left( on device)?|Disk ?quota( exceeded)?|File (too large|size limit exceeded)", re.IGNORECASE
)
"""Finds a full disk in a compiler's messages, as the C library words it and as zig does."""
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
    """Return the flags that compile for a CPU."""
    if cpu.startswith("x86-64"):
        return (f"-march={cpu.replace('-', '_') if zig else cpu}",)
    return ("-msimd128",) if cpu == "simd128" else ()


@cache
def _packing_flags(compiler: tuple[str, ...]) -> tuple[str, ...]:
    """Return the flag that keeps GNU ld from padding code to whole pages. Linkers that do not pad may refuse it."""
    offered = subprocess.run([*compiler, "-Wl,--help"], capture_output=True, check=False).stdout
    return ("-Wl,-z,noseparate-code",) if b"noseparate-code" in offered else ()


def _remove(folder: Path, files: Iterable[str]) -> None:
    for file in files:
        (folder / file).unlink()


@dataclass(frozen=True)
class Toolchain:
    """A Toolchain holds the commands that compile and archive for one target."""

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
        if done.returncode:
            raise self._failure(folder, command, done)

    def _failure(self, folder: Path, command: tuple[str, ...], done: subprocess.CompletedProcess[str]) -> InputError:
        if full := _NO_ROOM.search(done.stderr):
            places = f"{folder.parent}, and in {tempfile.gettempdir()} (TMPDIR)"
            return InputError(f"the C compiler cannot write its files: {full[0]}; free some space in {places}")
        lines = done.stderr.splitlines() or [f"exit code {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[-1])
        if self.target.triple:
            remedy = "check the free space in zig's cache, or reinstall ziglang"
        else:
            remedy = "set CC to GCC 11, Clang 14 or a later one"
        return InputError(f"{shlex.join(command)} failed: {cause.strip()}; {remedy}")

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

    def _identity(self) -> list[object]:
        """Return a cache key for the compiler. Its version tells of the one behind a wrapper such as ccache."""
        version = b""
        with suppress(OSError):  # Compiling will say that it cannot be run.
            version = subprocess.run([*self.compiler, "--version"], capture_output=True, check=False).stdout
        return [*program_identity(self.compiler), version.hex(), *map(os.environ.get, _COMPILER_VARIABLES)]

    def _compile_units(
        self, folder: Path, flags_by_unit: Mapping[str, Sequence[str]], cached: Collection[str] = ()
    ) -> None:
        """Compile each UNIT.c to UNIT.o, two at a time. Those that are never `cached` show that the compiler works."""

        def compile_unit(unit: str) -> None:
            flags = flags_by_unit[unit]
            run_compiler = partial(self._compile_unit, folder, f"{unit}.c", f"{unit}.o", flags)
            if unit in cached:
                command = self._identity(), _COMMON_FLAGS, self.target.compile_flags, flags
                object_cache.fetch_or_compile(folder / f"{unit}.o", command, run_compiler)
            else:
                run_compiler()

        with ThreadPoolExecutor(2) as pool:
            list(pool.map(compile_unit, flags_by_unit))

    def _compile_for_microcontroller(self, folder: Path, name: str) -> int:
        units = {name: ("-Os",), f"{name}_kernels": MICROCONTROLLER_FLAGS, f"{name}_weights": ("-Os",)}
        self._compile_units(folder, units)
        objects = [f"{unit}.o" for unit in units]
        self._run(folder, self.archiver, "rcs", self.target.library(name), *objects)
        code_bytes = bare_metal.flash_bytes([folder / f"{name}.o", folder / f"{name}_kernels.o"])
        _remove(folder, objects)
        return code_bytes

    def link_for_emulator(self, folder: Path, name: str, main: Path) -> Path:
        """Link a program for QEMU beside `main`, which defines `start` and the section `.vectors`, and return it."""
        assert self.target.microcontroller
        script, program = main.with_suffix(".ld"), main.with_suffix(".elf")
        script.write_text(bare_metal.linker_script(self.target.microcontroller), encoding="utf-8")
        self._compile_unit(folder, str(main), str(main.with_suffix(".o")), ("-Os", "-iquote", "."))
        # The other cores run the Cortex-M4's code too, so zig compiles one C library for all three.
        oldest = TARGETS["cortex-m4"].compile_flags[0]
        inputs = str(main.with_suffix(".o")), self.target.library(name), "-T", str(script)
        self._link(folder, str(program), oldest, "-static", "-Wl,-e,start,--gc-sections", *inputs)
        return program

    def compile(
        self, folder: Path, name: str, cpu: str, *, library_only: bool = False, unstripped: str | None = None
    ) -> int:
        """Make the target's library, and unless `library_only`, the static one and the runner. Return its code's bytes.

        `unstripped` is a file name under which to link the library once more, with its symbols.
        """
        if self.target.microcontroller:
            return self._compile_for_microcontroller(folder, name)
        zig = any(Path(word).name.startswith("zig") for word in self.compiler)
        # The C API must run on any CPU, in order to refuse one.
        baseline = cpu_flags("x86-64" if cpu.startswith("x86-64") else cpu, zig)
        units = {
            f"{name}_kernels{suffix}": (*KERNEL_FLAGS, *cpu_flags(level, zig))
            for level, suffix in kernel_units(cpu).items()
        }
        kernels = list(units)
        units[name] = "-Os", *baseline
        objects = [f"{unit}.o" for unit in units]
        runner = None if library_only else self.target.runner(name)
        if runner and not self.target.static:
            units[f"{name}_run"] = "-Os", *baseline
        # zig has a cache of its own, and so have partitions. CC may be a script, whose doings no key can cover.
        is_cached = not (zig or library_only or os.environ.get("CC"))
        self._compile_units(folder, units, cached=kernels if is_cached else ())
        self._link(folder, self.target.library(name), *self._library_flags(name), *objects)
        if unstripped:
            self._link(folder, unstripped, *self._library_flags(name), *objects, strip=False)
        if runner:
            self._run(folder, self.archiver, "rcs", f"lib{name}.a", *objects)
            if self.target.static:
                self.link_static(folder, name, f"{name}_run.c", runner)
            else:
                self._link(folder, runner, f"{name}_run.o", *objects)
        _remove(folder, (f"{unit}.o" for unit in units))
        return (folder / self.target.library(name)).stat().st_size

    def link_static(self, folder: Path, name: str, main: str, out: str) -> None:
        """Link a Linux program that needs no C library. Its kernels are the very objects of libNAME.a."""
        objects = f"{out}.main.o", f"{out}.runtime.o"
        self._compile_unit(folder, main, objects[0], ("-Os", "-iquote", "."), static=True)
        self._compile_unit(folder, f"{name}.c", objects[1], ("-Os",), static=True)
        self._link(folder, out, "-static", *objects, f"lib{name}.a", static=True)
        _remove(folder, objects)


def find_toolchain(target: Target = HOST) -> Toolchain:
    """Return zig for another machine. For this one, return $CC, else the system's compiler, else zig."""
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
    """Return a cache key that changes when the command does, or the file behind it. Nothing is run."""
    if (path := shutil.which(command[0])) is None:
        return [*command, None, None]
    status = Path(path).stat()
    return [*command, os.path.realpath(path), (status.st_size, status.st_mtime_ns)]
