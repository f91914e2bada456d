"""The whole pipeline: captured entries are lowered, written as C, compiled, verified and installed."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from opcarve.capture.model import Captured
from opcarve.common.records.build import BuildResult, Verification
from opcarve.common.records.manifest import UNNAMED_ENTRY
from opcarve.common.records.metrics import CompilerMetrics
from opcarve.errors import InputError, VerificationError
from opcarve.native import costs
from opcarve.native.arithmetic import Arithmetic
from opcarve.native.emit.folder import GeneratedSources, write_manifest, write_sources
from opcarve.native.emit.footprint import largest_buffers
from opcarve.native.emit.weight_summary import describe_weights
from opcarve.native.extension import Extension
from opcarve.native.frontend.cache import FrontendCache
from opcarve.native.frontend.holes import refuse_holes
from opcarve.native.frontend.lower import Lowered
from opcarve.native.kernels.formats import PRECISIONS
from opcarve.native.precision.allocation import allocator_for, over_budget
from opcarve.native.precision.bfloat16 import advice_for_float32
from opcarve.native.precision.convolutions import advice_without_samples
from opcarve.native.support import lower_or_refuse
from opcarve.native.toolchain.compilers import Toolchain
from opcarve.native.toolchain.cpus import has_fast_bfloat16
from opcarve.native.toolchain.install import installing
from opcarve.native.toolchain.targets import HOST
from opcarve.native.verify.cases import questions_for
from opcarve.native.verify.remedies import refusal
from opcarve.native.verify.stored_calls import calls_to_store
from opcarve.native.verify.verifier import Verifier
from opcarve.reference.samples import Sample
from opcarve.reference.tolerance import Tolerance
from opcarve.runtime.answers import write_answers
from opcarve.runtime.checksums import write_checksums

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Build:
    result: BuildResult
    identity: str
    costs: CompilerMetrics | None


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What the user asked of a build."""

    model: str
    """The model as the user named it."""
    commit: str | None = None
    """The hub's commit of an `hf:` model."""
    name: str
    cpu: str
    cpu_was_given: bool = False
    """Otherwise `cpu` is a default, to which `package` may add the levels below it."""
    toolchain: Toolchain
    arithmetic: Arithmetic
    tolerance: Tolerance
    samples: Sequence[Sample] = ()
    """The user's own inputs, in the order in which they run."""
    extension: Extension = field(default_factory=Extension)
    measures_costs: bool = False
    max_memory: int | None = None
    """In bytes, for one thread."""
    allow_holes: bool = False
    """Whether a range may have sizes that eager takes and the build does not."""


def _require_budgets(written: GeneratedSources, settings: Settings) -> None:
    if (limit := settings.arithmetic.max_weights) is not None and written.weight_bytes > limit:
        raise over_budget(limit, written.weight_bytes, written.weights)
    if (limit := settings.max_memory) is not None and written.memory_bytes > limit:
        raise InputError(
            f"--max-memory is {limit:,} bytes, and a run needs {written.memory_bytes:,}; the largest buffers are "
            f"{largest_buffers(written.tables)}; use smaller inputs, or --precision int8 with --samples"
        )


def _require_fixed_sizes(entries: Mapping[str, Lowered], target: str) -> None:
    """A board's memory is stated exactly, and cannot grow."""
    for lowered in entries.values():
        if lowered.axes:
            cause = f"{lowered.axes[0].name} is dynamic"
            raise InputError(f"a build for {target} has fixed sizes, and {cause}; build each size as an entry")
        if lowered.program.size_slots:
            cause = "the model has one that depends on its data"
            raise InputError(f"a build for {target} has fixed sizes, and {cause}; use a mask or topk there")


def _manifest_facts(settings: Settings, verification: Verification) -> dict[str, Any]:
    """What a finished build's manifest says of how it was asked for and verified."""
    facts: dict[str, Any] = {"model": settings.model, "precision": settings.arithmetic.precision}
    facts |= {"cpu_was_given": settings.cpu_was_given, "allow_holes": settings.allow_holes}
    if settings.commit:
        facts["commit"] = settings.commit
    facts |= settings.extension.manifest_fields
    return facts | {"verification": asdict(verification)}


def _install(entries: Mapping[str, Lowered], out: Path, settings: Settings) -> Build:
    name, cpu, toolchain, target = settings.name, settings.cpu, settings.toolchain, settings.toolchain.target
    precision = settings.arithmetic.precision
    # Costs are read from one CPU's machine code, as this machine's compiler leaves it.
    measured = settings.measures_costs and target is HOST and "," not in cpu
    with installing(out) as folder:
        users_samples = () if settings.extension.has_synthetic_samples else settings.samples
        allocator = allocator_for(entries, settings.arithmetic, settings.samples, calibrates=bool(users_samples))
        addition = settings.extension.c_api
        written = write_sources(entries, folder, name, cpu, target, settings.arithmetic, allocator, addition)
        _require_budgets(written, settings)
        for file, content in settings.extension.files.items():
            (folder / file).write_bytes(content)
            written = replace(written, files=(*written.files, file))
        log.info("running eager PyTorch")
        questions = questions_for(written, settings.samples)
        if PRECISIONS[precision].calibrates:
            questions = replace(questions, notes=questions.notes + advice_without_samples(entries, users_samples))
        log.info("compiling %d kernels for %s", len(written.kernels), cpu)
        if target.triple:
            log.info("the first time, zig also compiles the C library of %s, which can take minutes", target.name)
        code_bytes = toolchain.compile(folder, name, cpu, symbols=costs.SYMBOLS if measured else "")
        metrics = costs.measure(folder, written) if measured else None
        (folder / costs.SYMBOLS).unlink(missing_ok=True)
        write_manifest(folder, written)
        log.info("verifying against eager PyTorch")
        tolerance = settings.tolerance
        if written.arrived_quantised and tolerance == Tolerance():  # A last bit can move a value by a whole level.
            tolerance = Tolerance(error_bound=PRECISIONS["int8"].error_bound)
        # Invented calls leave a task's cache as no real input could, such as with thousands of positions never written.
        drives_state = bool(settings.extension.drives_entries and settings.samples and written.tables.buffers("state"))
        # Calibrated ranges hold for inputs like the samples, and clip others.
        calibrated = any(each.place != "own" for lowered in entries.values() for each in lowered.quantization_points)
        verifier = Verifier(
            written=written,
            folder=folder,
            toolchain=toolchain,
            tolerance=tolerance,
            questions=questions,
            bounds_invented=not (calibrated or (drives_state and settings.arithmetic.is_quantised)),
        )
        verification = verifier.run()
        if verification.ok is False:
            raise refusal(verification)
        if settings.extension.verify:
            with verifier.runnable_folder() as runnable:
                verification = settings.extension.verify(runnable, verification)
        write_manifest(folder, written, **_manifest_facts(settings, verification), code_bytes=code_bytes)
        write_answers(folder, calls_to_store(questions.seeded, verifier.runs))
        write_checksums(folder, written.files)
    offers_bfloat16 = settings.arithmetic.has_bfloat16 and has_fast_bfloat16() and not settings.arithmetic.is_quantised
    result = BuildResult(
        ok=True,
        model=settings.model,
        name=name,
        folder=str(out),
        cpu=cpu,
        precision=precision,
        operators=written.operators,
        kernels=written.kernels,
        code_bytes=code_bytes,
        weight_bytes=written.weight_bytes,
        arena_bytes=written.arena_bytes,
        verification=verification,
        target=target.name,
        library=target.library(name),
        weights=describe_weights(written.weights),
        entries=tuple(entry for entry in written.signatures if entry != UNNAMED_ENTRY),
        variants=len(entries) - len(written.signatures),
        holes=written.holes,
        memory_bytes=written.memory_bytes,
        advice=advice_for_float32(written.weights) if offers_bfloat16 else (),
    )
    return Build(result=result, identity=written.identity, costs=metrics)


def compile_build(entries: Mapping[str, Captured], out: Path, settings: Settings, cache: FrontendCache) -> Build:
    """Leave a verified build in `out`, or raise and leave `out` as it was."""
    lowered = lower_or_refuse(entries, cache)
    if not settings.allow_holes:
        refuse_holes(lowered, for_task=settings.extension.drives_entries)
    if settings.toolchain.target.microcontroller:
        _require_fixed_sizes(lowered, settings.toolchain.target.name)
        settings = replace(settings, arithmetic=replace(settings.arithmetic, small=True, winograd=False))
    try:
        return _install(lowered, out, settings)
    except VerificationError as error:
        kernels = [kernel for entry in lowered.values() for kernel in entry.program.kernels]
        if error.verification.cause == "quantisation" or all(kernel.kind != "winograd" for kernel in kernels):
            raise
    log.info("outside the tolerance with Winograd's convolution, which rounds more; trying without it")
    direct = replace(settings, arithmetic=replace(settings.arithmetic, winograd=False))
    return _install(lower_or_refuse(entries, cache), out, direct)
