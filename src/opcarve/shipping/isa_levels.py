"""Recompiles a build for the x86-64 levels below its own, since a wheel's tag cannot keep it off an older CPU."""

import json
import logging
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from opcarve.common import extras
from opcarve.common.compare import RTOL, typical_magnitude
from opcarve.common.records import manifest as manifest_file
from opcarve.errors import InputError
from opcarve.native.toolchain.compilers import Toolchain, find_toolchain
from opcarve.native.toolchain.targets import HOST, TARGETS, X86_LEVELS, kernel_units
from opcarve.runtime import Entry, Network, answers
from opcarve.runtime.answers import StoredCall, StoredOutput
from opcarve.runtime.arrays import Array
from opcarve.runtime.seeded_inputs import INPUT_STYLES, seeded_inputs
from opcarve.shipping.contents import Contents
from opcarve.shipping.glibc import oldest_glibc

log = logging.getLogger(__name__)

_ZIG_GLIBC = (2, 28)
"""The version of glibc that the cross compiler links against."""
_QUANTISED_RTOL = 2e-2
"""Where activations are quantised, a last-bit difference between two ISA levels can move a value to the next code."""
_PROGRAM_TABLE = "static const oc_program *const programs[] = {"
"""The start of the table in NAME.c, of every release, that lists each ISA level's program from the highest down."""


def lacks_lower_levels(contents: Contents) -> bool:
    """Return whether the build has only the ISA level that it got by default, and this machine runs lower ones."""
    manifest = contents.manifest
    _baseline, *higher_levels = X86_LEVELS
    return manifest["cpu"] in higher_levels and not manifest["cpu_was_given"] and manifest["target"] == HOST.name


def with_lower_levels(contents: Contents, folder: Path) -> Contents:
    """Compile and verify, in `folder`, a library for every x86-64 level up to the build's, and return that build."""
    isa_levels = X86_LEVELS[: X86_LEVELS.index(contents.manifest["cpu"]) + 1]
    cpus = ",".join(isa_levels)
    remedy = f"build again with --cpu {cpus}, or with --cpu {isa_levels[-1]} for a wheel that needs that level"
    sequences = _call_sequences(contents)
    if not sequences:
        raise InputError(f"the build in {contents.folder} has no calls to verify other CPUs on; {remedy}")
    log.info("compiling the kernels for %s", cpus)
    recompiled = _recompile(contents, folder, cpus)
    for isa_level in isa_levels:
        if problem := _first_problem(folder, isa_level, sequences):
            raise InputError(f"compiled for {isa_level}, the build differs from itself: {problem}; {remedy}")
    return recompiled


def _recompile(contents: Contents, folder: Path, cpus: str) -> Contents:
    """Make `folder` a build with a new library for `cpus`, and links to the original's other files."""
    toolchain = _toolchain(contents)
    _write_sources(contents, folder, cpus)
    toolchain.compile(folder, contents.prefix, cpus, library_only=True)
    for file in contents.runtime_files():
        if not (folder / file).exists():
            (folder / file).symlink_to((contents.folder / file).absolute())
    manifest = contents.manifest | {"cpu": cpus}
    (folder / manifest_file.FILE).write_text(json.dumps(manifest), encoding="utf-8")
    return replace(contents, folder=folder, manifest=manifest)


def _toolchain(contents: Contents) -> Toolchain:
    """Return the cross compiler if the library may have come from it, so that it needs no newer glibc than before."""
    may_be_from_zig = oldest_glibc(contents.folder / HOST.library(contents.prefix)) <= _ZIG_GLIBC
    return find_toolchain(TARGETS[HOST.name] if may_be_from_zig and extras.installed("cross") else HOST)


def _write_sources(contents: Contents, folder: Path, cpus: str) -> None:
    """Copy the build's C, and add a translation unit and a table row for every ISA level above the lowest.

    The kernels' source is the same for all levels, and only the compiler's flags differ.
    """
    for file in contents.manifest["files"]:
        if file.endswith((".c", ".h")):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(contents.folder / file, folder / file)
    name = contents.prefix
    _lowest, *higher_suffixes = kernel_units(cpus).values()
    programs = []
    for suffix in higher_suffixes:
        program = f"{name}_program{suffix}"
        unit = f'#define OC_PROGRAM {program}\n#include "{name}_kernels.c"\n'
        (folder / f"{name}_kernels{suffix}.c").write_text(unit, encoding="utf-8")
        programs.append(program)
    declarations = "".join(f"extern OC_HIDDEN const oc_program {program};\n" for program in programs)
    rows = "".join(f"&{program}, " for program in reversed(programs))
    api_file = folder / f"{name}.c"
    api_source = api_file.read_text(encoding="utf-8")
    api_file.write_text(api_source.replace(_PROGRAM_TABLE, declarations + _PROGRAM_TABLE + rows), encoding="utf-8")


def _first_problem(folder: Path, isa_level: str, sequences: Sequence[Sequence[StoredCall]]) -> str | None:
    """Repeat the calls at one ISA level, and describe the first wrong output, if there is one."""
    with Network(folder, cpu=isa_level, check_weights=False) as network:
        for calls in sequences:
            network.reset()
            if problem := next(answers.answer_problems(network, calls), None):
                return problem
    return None


def _call_sequences(contents: Contents) -> list[Sequence[StoredCall]]:
    """Return the calls to verify the new library on, in sequences that start from the model's initial state.

    They are the build's stored calls if it has any. Otherwise they are recorded from its own verified library.
    """
    manifest = contents.manifest
    if answers.FILE in manifest["files"] and (stored := answers.read_answers(contents.folder)):
        return [stored]
    if None in manifest["steps"]:  # This is a jump. It may be that of a loop, which need not end on seeded inputs.
        return []
    min_rtol = 0.0 if manifest["precision"] == "float32" else _QUANTISED_RTOL
    with Network(contents.folder, check_weights=False) as network:
        calls = [_record_call(network, entry, min_rtol) for entry in network.entries.values()]
    return [[call] for call in calls if call is not None]


def _record_call(network: Network, entry: Entry, min_rtol: float) -> StoredCall | None:
    """Return an entry's answer to the first style of seeded inputs that it accepts, or None if it accepts none."""
    lengths = {axis.name: axis.example for axis in entry.axes.values()}
    for style in INPUT_STYLES:
        call = StoredCall(entry=entry.name, inputs=seeded_inputs(entry.inputs, lengths, style), outputs={})
        network.reset()
        try:
            outputs = entry.run(call.arrays())
        except InputError:
            continue
        return replace(call, outputs={name: _with_tolerance(output, min_rtol) for name, output in outputs.items()})
    return None


def _with_tolerance(output: Array, min_rtol: float) -> StoredOutput:
    """Return an output with the tolerance of its dtype. Integers and booleans must match exactly."""
    rtol = atol = 0.0
    if output.dtype.name in RTOL:
        rtol = max(RTOL[output.dtype.name], min_rtol)
        atol = rtol * typical_magnitude(output)
    return StoredOutput(shape=output.shape, excerpt=answers.excerpt_of(output), rtol=rtol, atol=atol)
