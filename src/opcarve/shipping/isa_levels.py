"""A library for the x86-64 levels below a build's own, since a wheel's tag cannot keep it from any of them."""

import json
import logging
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from opcarve.common import extras
from opcarve.common.compare import RTOL, typical_magnitude
from opcarve.common.records import manifest
from opcarve.errors import InputError
from opcarve.native.toolchain.compilers import Toolchain, find_toolchain
from opcarve.native.toolchain.targets import HOST, TARGETS, X86_LEVELS, kernel_units
from opcarve.runtime import Network, answers
from opcarve.runtime.answers import StoredCall, StoredOutput
from opcarve.runtime.arrays import Array
from opcarve.runtime.seeded_inputs import INPUT_STYLES, seeded_inputs
from opcarve.shipping.contents import Contents
from opcarve.shipping.glibc import oldest_glibc

log = logging.getLogger(__name__)

_ZIGS_GLIBC = (2, 28)
_QUANTISED_RTOL = 2e-2
"""Where activations are quantised, one last bit of difference between two levels can move a value by a whole step."""


def lacks_levels(contents: Contents) -> bool:
    """Whether the build has only the level that it got by default, and this machine can verify those below it."""
    document = contents.manifest
    return document["cpu"] in X86_LEVELS[1:] and not document.get("cpu_was_given") and document["target"] == HOST.name


def _toolchain(contents: Contents) -> Toolchain:
    """One that leaves the library on as old a glibc as it had."""
    may_be_zigs = oldest_glibc(contents.folder / HOST.library(contents.prefix)) <= _ZIGS_GLIBC
    return find_toolchain(TARGETS[HOST.name] if may_be_zigs and extras.installed("cross") else HOST)


def _write_sources(contents: Contents, folder: Path, cpus: str) -> None:
    """The kernels' source is the same for every level. Only the list of programs in NAME.c differs."""
    name, suffixes = contents.prefix, list(kernel_units(cpus).values())
    for file in contents.manifest["files"]:
        if file.endswith((".c", ".h")):
            (folder / file).parent.mkdir(exist_ok=True)
            shutil.copyfile(contents.folder / file, folder / file)
    for suffix in suffixes[1:]:
        source = f'#define OC_PROGRAM {name}_program{suffix}\n#include "{name}_kernels.c"\n'
        (folder / f"{name}_kernels{suffix}.c").write_text(source, encoding="utf-8")
    declarations = "".join(f"extern OC_HIDDEN const oc_program {name}_program{suffix};\n" for suffix in suffixes[1:])
    higher = "".join(f"&{name}_program{suffix}, " for suffix in reversed(suffixes[1:]))
    opening, api = "static const oc_program *const programs[] = {", folder / f"{name}.c"
    api.write_text(api.read_text(encoding="utf-8").replace(opening, declarations + opening + higher), encoding="utf-8")


def _output_near(array: Array, least_rtol: float) -> StoredOutput:
    rtol = max(RTOL[array.dtype.name], least_rtol) if array.dtype.name in RTOL else 0.0
    atol = rtol * typical_magnitude(array) if rtol else 0.0
    return StoredOutput(shape=array.shape, excerpt=answers.excerpt_of(array), rtol=rtol, atol=atol)


def _answers_of_own_level(contents: Contents) -> list[StoredCall]:
    """For a build that stores no calls: what its verified library answers to seeded inputs."""
    if None in contents.manifest["steps"]:  # A jump may be that of a loop, which need not end on such inputs.
        return []
    least_rtol = 0.0 if contents.manifest["precision"] == "float32" else _QUANTISED_RTOL
    calls = []
    with Network(contents.folder, check_weights=False) as network:
        for name, entry in network.entries.items():
            lengths = {axis.name: axis.example for axis in entry.axes.values()}
            for style in INPUT_STYLES:
                call = StoredCall(entry=name, inputs=seeded_inputs(entry.inputs, lengths, style), outputs={})
                network.reset()
                try:
                    results = entry.run(call.arrays())
                except InputError:
                    continue
                outputs = {output: _output_near(array, least_rtol) for output, array in results.items()}
                calls.append(replace(call, outputs=outputs))
                break
    return calls


def _sequences_to_repeat(contents: Contents) -> list[Sequence[StoredCall]]:
    """Each starts from the model's first state."""
    if answers.FILE in contents.manifest["files"] and (stored := answers.read_answers(contents.folder)):
        return [stored]
    return [[call] for call in _answers_of_own_level(contents)]


def with_lower_levels(contents: Contents, folder: Path) -> Contents:
    """The same contents with a library for every level up to the build's, compiled and verified in `folder`."""
    levels = X86_LEVELS[: X86_LEVELS.index(contents.manifest["cpu"]) + 1]
    cpus, name = ",".join(levels), contents.prefix
    remedy = f"build again with --cpu {cpus}, or with --cpu {levels[-1]} for a wheel that needs that level"
    if not (sequences := _sequences_to_repeat(contents)):
        raise InputError(f"the build in {contents.folder} has no calls to verify other CPUs on; {remedy}")
    log.info("compiling the kernels for %s", cpus)
    toolchain = _toolchain(contents)
    _write_sources(contents, folder, cpus)
    toolchain.compile(folder, name, cpus, library_only=True)
    for file in contents.runtime_files():
        if not (folder / file).exists():
            (folder / file).symlink_to((contents.folder / file).absolute())
    widened = replace(contents, folder=folder, manifest=contents.manifest | {"cpu": cpus})
    (folder / manifest.FILE).write_text(json.dumps(widened.manifest), encoding="utf-8")
    for level in levels:
        with Network(folder, cpu=level, check_weights=False) as network:
            for calls in sequences:
                network.reset()
                if problem := next(answers.answer_problems(network, calls), None):
                    raise InputError(f"compiled for {level}, the build differs from itself: {problem}; {remedy}")
    return widened
