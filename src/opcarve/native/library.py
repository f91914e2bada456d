"""The stage that compiles: it turns a folder of generated sources into one that can be loaded."""

import logging
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from opcarve.common.records.metrics import CompilerMetrics
from opcarve.native.costs import measure_costs
from opcarve.native.earlier_build import EarlierBuild
from opcarve.native.emit.build import GeneratedSources
from opcarve.native.toolchain.targets import HOST

log = logging.getLogger(__name__)

_UNSTRIPPED = "symbols.so"
"""The name of a second link of the library, which keeps its symbols. It is measured and then deleted."""


@dataclass(frozen=True, kw_only=True)
class Library:
    """A Library holds the size of a compiled library, and its costs if they were asked for and can be measured."""

    code_bytes: int
    costs: CompilerMetrics | None


def compile_library(sources: GeneratedSources, folder: Path, *, library_only: bool = False) -> Library:
    """Compile the library and, unless `library_only`, the static library and the runner."""
    settings = sources.settings
    log.info("compiling %d kernels for %s", len(sources.tables.functions), settings.cpu)
    if settings.target.triple:
        log.info("the first time, zig also compiles the C library of %s, which can take minutes", settings.target.name)
    # Costs are read from one CPU's machine code, as this machine's compiler leaves it.
    measures = settings.measures_costs and settings.target is HOST and "," not in settings.cpu
    code_bytes = settings.toolchain.compile(
        folder, settings.name, settings.cpu, library_only=library_only, unstripped=_UNSTRIPPED if measures else None
    )
    costs = None
    if measures:
        costs = measure_costs(sources, folder / settings.target.library(settings.name), folder / _UNSTRIPPED)
        (folder / _UNSTRIPPED).unlink()
    return Library(code_bytes=code_bytes, costs=costs)


def keep_library(earlier: EarlierBuild, sources: GeneratedSources, folder: Path) -> Library:
    """Copy an earlier build's library and its sources into `folder`, so that the new weights are verified on it.

    A microcontroller's library holds the weights too, and so is compiled again from the earlier kernels.
    """
    name, target = sources.settings.name, sources.settings.target
    kept = [f"{name}_kernels.c", *(() if target.microcontroller else target.products(name))]
    for file in kept:
        with suppress(FileNotFoundError):  # It is reported below.
            shutil.copyfile(earlier.folder / file, folder / file)
            shutil.copymode(earlier.folder / file, folder / file)
    earlier.require_intact(kept, folder)
    if target.microcontroller:
        return compile_library(sources, folder)
    return Library(code_bytes=earlier.manifest["code_bytes"], costs=None)
