"""Finds how much of a build can run on this machine, and compiles its sources for this machine where none can."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from opcarve.native.emit.build import GeneratedSources
from opcarve.native.emit.interface import hosted_sources
from opcarve.native.emit.manifest import write_manifest
from opcarve.native.emit.sources import shipped_headers
from opcarve.native.memory.arena import byte_count
from opcarve.native.toolchain import bare_metal
from opcarve.native.toolchain.compilers import find_toolchain
from opcarve.native.toolchain.cpus import runnable_cpus
from opcarve.native.toolchain.targets import HOST, X86_LEVELS, Target
from opcarve.runtime import Network, load

_NOT_EMULATED = "x86-64-v4"
"""qemu has no AVX-512."""


@dataclass(frozen=True, kw_only=True)
class Coverage:
    """A Coverage says which of a build's CPUs can run here, and how."""

    cpus: list[str]
    emulator: str | None = None
    """The path of the program that runs them, unless this process can."""
    unverified: str | None = None
    """Why the other CPUs cannot run, if there are any."""


def find_emulator(target: Target) -> str | None:
    return next(filter(None, map(shutil.which, target.emulators)), None)


def _bytes_on_microcontroller(sources: GeneratedSources) -> int:
    io = (buffer for layout in sources.memory.layouts.values() for buffer in layout.io.values())
    return sources.weight_bytes + sources.memory_bytes + sum(map(byte_count, io))


def find_coverage(sources: GeneratedSources) -> Coverage:
    """Return which of a build's CPUs this machine can run, by itself or under an emulator."""
    target, cpus = sources.settings.target, sources.settings.cpu.split(",")

    def all_but(missed: list[str], runner: str, emulator: str | None = None) -> Coverage:
        unverified = f"{runner} cannot run {', '.join(missed)} code" if missed else None
        return Coverage(cpus=[cpu for cpu in cpus if cpu not in missed], emulator=emulator, unverified=unverified)

    if target.name == HOST.name:
        return all_but([cpu for cpu in cpus if cpu in X86_LEVELS and cpu not in runnable_cpus()], "this machine")
    core = target.microcontroller
    if core and not bare_metal.fits_emulator(core, _bytes_on_microcontroller(sources)):
        return Coverage(cpus=[], unverified=f"QEMU's {core.machine} has too little memory to run this {cpus[0]} build")
    if emulator := find_emulator(target):
        return all_but([cpu for cpu in cpus if cpu == _NOT_EMULATED], "qemu", emulator)
    if target.emulators:
        return Coverage(cpus=[], unverified=f"{target.emulators[0]} is not on PATH")
    return Coverage(cpus=[], unverified=f"{target.name} code is compiled and not run")


def host_cpu() -> str:
    """Return the CPU of a host build, which is the best that this machine has."""
    return runnable_cpus()[-1]


@contextmanager
def host_build(sources: GeneratedSources, folder: Path) -> Iterator[Network]:
    """Compile the same kernels' sources for this machine in a temporary folder, and open them."""
    settings = replace(sources.settings, toolchain=find_toolchain(), cpu=host_cpu())
    weights = folder / f"{settings.name}.weights"
    with tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
        not_copied = shutil.ignore_patterns(weights.name, *sources.settings.target.products(settings.name))
        copy = shutil.copytree(folder, Path(temporary, "build"), ignore=not_copied)
        (copy / weights.name).symlink_to(weights)
        texts = hosted_sources(settings, sources.memory, sources.memory_bytes)
        # A microcontroller's build has none of the host's runtime.
        headers = shipped_headers(texts.values(), settings.extension.c_api)
        texts |= {file: text for file, text in headers.items() if not (copy / file).exists()}
        for file, text in texts.items():
            (copy / file).write_text(text, encoding="utf-8")
        settings.toolchain.compile(copy, settings.name, settings.cpu, library_only=True)
        write_manifest(copy, replace(sources, settings=settings))
        with load(copy) as network:
            yield network
