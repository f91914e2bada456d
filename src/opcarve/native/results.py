"""The last stage: it completes a verified folder with its records, and sums the build up for the caller."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from opcarve.common.records.build import BuildResult, Verification
from opcarve.common.records.manifest import UNNAMED_ENTRY
from opcarve.common.records.metrics import CompilerMetrics
from opcarve.native.earlier_build import Choices
from opcarve.native.emit.build import GeneratedSources
from opcarve.native.emit.manifest import write_manifest
from opcarve.native.library import Library
from opcarve.native.like import tensors_of
from opcarve.native.precision.bfloat16 import advice_for_float32
from opcarve.native.settings import Settings
from opcarve.native.toolchain.cpus import has_fast_bfloat16
from opcarve.native.verify.verifier import Verified
from opcarve.runtime.answers import write_answers
from opcarve.runtime.checksums import write_checksums


@dataclass(frozen=True, kw_only=True)
class Build:
    """A Build is what the compiler returns: the user's summary, and what only the caller needs."""

    result: BuildResult
    costs: CompilerMetrics | None


def _provenance(settings: Settings, verification: Verification) -> dict[str, Any]:
    """Return what a finished build's manifest says of how it was asked for and verified."""
    return {
        "model": settings.model,
        "precision": settings.arithmetic.precision,
        "cpu_was_given": settings.cpu_was_given,
        "allow_holes": settings.allow_holes,
        **({"commit": settings.commit} if settings.commit else {}),
        **settings.extension.manifest_fields,
        "verification": asdict(verification),
    }


def _for_later_builds(sources: GeneratedSources) -> dict[str, Any]:
    """Return what a manifest tells a build with `--like`."""
    arithmetic, calibration = sources.settings.arithmetic, sources.calibration
    choices = Choices(
        winograd=arithmetic.winograd,
        has_bfloat16=arithmetic.has_bfloat16,
        weights=calibration.weight_choices,
        convolutions=calibration.convolution_choices,
        stored_states=sources.stored_states,
    )
    entries = {entry: sources.graphs[entry].captured for entry in sources.signatures}
    return {"options": sources.settings.options, "tensors": tensors_of(entries), "choices": asdict(choices)}


def _files_to_ship(settings: Settings, folder: Path) -> tuple[str, ...]:
    """Return what a program that has the earlier library needs of a build with `--like`."""
    if not (earlier := settings.like):
        return ()
    changed = (file for file in settings.extension.files if not earlier.has_copy_of(folder, file))
    return f"{settings.name}.weights", *changed


def _summary(
    sources: GeneratedSources, library: Library, verification: Verification, folder: Path, out: Path
) -> BuildResult:
    settings, arithmetic = sources.settings, sources.settings.arithmetic
    could_use_bfloat16 = arithmetic.has_bfloat16 and has_fast_bfloat16() and not arithmetic.is_quantised
    return BuildResult(
        ok=True,
        model=settings.model,
        name=settings.name,
        folder=str(out),
        cpu=settings.cpu,
        precision=arithmetic.precision,
        operators=sources.operators,
        kernels=sources.kernels,
        code_bytes=library.code_bytes,
        weight_bytes=sources.weight_bytes,
        arena_bytes=sources.memory.arena_bytes(),
        verification=verification,
        target=settings.target.name,
        library=settings.target.library(settings.name),
        weights=sources.calibration.summary,
        entries=tuple(entry for entry in sources.signatures if entry != UNNAMED_ENTRY),
        variants=len(sources.graphs) - len(sources.signatures),
        holes=sources.holes,
        memory_bytes=sources.memory_bytes,
        advice=advice_for_float32(sources.calibration.weights) if could_use_bfloat16 and not settings.like else (),
        like=str(settings.like.folder) if settings.like else None,
        files_to_ship=_files_to_ship(settings, folder),
    )


def finish_folder(sources: GeneratedSources, library: Library, verified: Verified, folder: Path, out: Path) -> Build:
    """Write the final manifest, the stored calls and the checksums into the draft `folder`, which becomes `out`."""
    provenance = _provenance(sources.settings, verified.verification)
    write_manifest(folder, sources, **provenance, code_bytes=library.code_bytes, **_for_later_builds(sources))
    write_answers(folder, verified.stored_calls)
    write_checksums(folder, sources.files)
    result = _summary(sources, library, verified.verification, folder, out)
    return Build(result=result, costs=library.costs)
