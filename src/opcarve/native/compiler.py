"""The compiler's pipeline: the stages that take captured entries to a verified, installed C library."""

import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from opcarve.capture.model import Captured
from opcarve.errors import VerificationError
from opcarve.native.emit.build import GeneratedSources, emit, emit_weights
from opcarve.native.emit.manifest import write_manifest
from opcarve.native.frontend.cache import FrontendCache
from opcarve.native.frontend.lower import Lowered
from opcarve.native.library import Library, compile_library, keep_library
from opcarve.native.like import require_same_code, require_same_interface, require_same_tensors
from opcarve.native.limits import check_budgets, check_sizes
from opcarve.native.memory.plan import plan_memory
from opcarve.native.passes.backends import backend_for
from opcarve.native.passes.pipeline import recognise, schedule
from opcarve.native.precision.calibration import calibrate
from opcarve.native.precision.formats import choose_formats
from opcarve.native.precision.rounding import round_weights
from opcarve.native.results import Build, finish_folder
from opcarve.native.settings import Settings
from opcarve.native.support import lower_or_refuse
from opcarve.native.toolchain.install import installing
from opcarve.native.verify.cases import make_test_cases
from opcarve.native.verify.verifier import verify

log = logging.getLogger(__name__)


def generate_sources(graphs: Mapping[str, Lowered], folder: Path, settings: Settings) -> GeneratedSources:
    """Run the stages from lowered graphs to a folder of C. They change the graphs' programs in place."""
    programs = [lowered.program for lowered in graphs.values()]
    recognised = recognise(programs, backend_for(settings.target), settings.arithmetic)
    formats = choose_formats(recognised)
    calibration = calibrate(graphs, formats, settings)
    scheduled = schedule(recognised)
    memory = plan_memory(graphs)
    return emit(calibration, scheduled, memory, folder, settings)


def generate_weights(sources: GeneratedSources, folder: Path) -> None:
    """Run the stages that round and write the weights, and then describe them and the code in a first manifest."""
    calibration = sources.calibration
    round_weights(sources.graphs, calibration.weights, sources.settings.rounding_samples, calibration.finished)
    emit_weights(sources, folder)
    write_manifest(folder, sources)


def _library(sources: GeneratedSources, folder: Path) -> Library:
    earlier = sources.settings.like
    return keep_library(earlier, sources, folder) if earlier else compile_library(sources, folder)


def _build(graphs: Mapping[str, Lowered], out: Path, settings: Settings) -> Build:
    """Run every stage after lowering in a draft folder, which replaces `out` only if they all succeed."""
    with installing(out) as folder, ThreadPoolExecutor(1) as background:
        sources = generate_sources(graphs, folder, settings)
        if settings.like:
            require_same_code(settings.like, sources, folder)
        check_budgets(sources)
        # No code depends on the weights' values, but a microcontroller's library holds them.
        compiling = None if settings.target.microcontroller else background.submit(_library, sources, folder)
        cases = make_test_cases(sources)  # Before the long work, so that a bad sample is refused early.
        generate_weights(sources, folder)
        library = compiling.result() if compiling else _library(sources, folder)
        verified = verify(sources, cases, folder)
        return finish_folder(sources, library, verified, folder, out)


def compile_build(entries: Mapping[str, Captured], out: Path, settings: Settings, cache: FrontendCache) -> Build:
    """Leave a verified build in `out`, or raise and leave `out` as it was."""
    if settings.like:
        require_same_tensors(settings.like, entries)
    graphs = lower_or_refuse(entries, cache)
    if settings.like:
        require_same_interface(settings.like, graphs)
    check_sizes(graphs, settings)
    try:
        return _build(graphs, out, settings)
    except VerificationError as error:
        if settings.like and (settings.arithmetic.is_quantised or _uses_winograd(graphs)):
            remark = "With --like the formats are the earlier build's; without it they are chosen for these weights"
            raise VerificationError(f"{str(error).rstrip('.')}. {remark}", error.verification) from error
        if error.verification.cause == "quantisation" or not _uses_winograd(graphs):
            raise
    log.info("outside the tolerance with Winograd's convolution, which rounds more; trying without it")
    direct = replace(settings, arithmetic=replace(settings.arithmetic, winograd=False))
    return _build(lower_or_refuse(entries, cache), out, direct)


def _uses_winograd(graphs: Mapping[str, Lowered]) -> bool:
    return any(kernel.kind == "winograd" for lowered in graphs.values() for kernel in lowered.program.kernels)
