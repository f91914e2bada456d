"""This module gathers what `report` shows: one capture of a model is checked, built, timed and compared with peers."""

import logging
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from opcarve.api.bench import bench, check_counts
from opcarve.api.build import arithmetic_of, build
from opcarve.api.check import check
from opcarve.api.ops import ops
from opcarve.api.recordings import recording_libraries
from opcarve.benchmarking.forked import run_forked
from opcarve.benchmarking.inputs import inputs_of, named_values
from opcarve.benchmarking.kernel_times import fastest_run, kernel_speeds
from opcarve.benchmarking.machine import processor, usable_cores
from opcarve.benchmarking.peer import installed_peers
from opcarve.benchmarking.reference import outputs_and_work
from opcarve.benchmarking.roofline import RooflineProbe
from opcarve.capture.model import Entries
from opcarve.capture.pipeline import capture_entries
from opcarve.capture.request import ModelRequest
from opcarve.capture.sites import quoted_line
from opcarve.common.compare import dtype_name
from opcarve.common.records.bench import Work
from opcarve.common.records.check import WHOLE_MODEL, CheckResult, TargetResult
from opcarve.common.records.manifest import qualified_name
from opcarve.common.records.metrics import CompilerMetrics
from opcarve.common.records.ops import ModelOperators
from opcarve.common.records.report import NotBuilt, Report, SourceLine, Timing
from opcarve.common.records.verdicts import Gap
from opcarve.errors import InputError, OpcarveError, UnservedError, VerificationError
from opcarve.native.emit.names import check_entry_names
from opcarve.operators.checking.targets import named_handlers, tool_versions
from opcarve.reference.user_samples import Samples, load_samples
from opcarve.runtime import load

log = logging.getLogger(__name__)


def _source_lines(entries: Entries) -> tuple[SourceLine, ...]:
    """Return the text of every line of the model that makes a call, where the program records it."""
    calls_by_line = {(call.site.file, call.site.line): call for call in entries.calls}
    lines = []
    for (file, line), call in calls_by_line.items():
        if file and line and (text := quoted_line(call.node.meta.get("stack_trace"), call.site)):
            lines.append(SourceLine(file, line, text))
    return tuple(lines)


def _input_specs(entries: Entries) -> dict[str, str]:
    return {
        qualified_name(entry, name): f"{dtype_name(leaf)}{list(leaf.shape)}"
        for entry, captured in entries.captured.items()
        for name, leaf in captured.inputs.items()
        if isinstance(leaf, torch.Tensor)
    }


def _unbuilt_report(entries: Entries, check_result: CheckResult) -> Report:
    """Return the part of the report that needs no build."""
    operators = ops(entries)
    assert isinstance(operators, ModelOperators)
    tried = [name for name, target in check_result.targets.items() if not target.skipped]
    return Report(
        ok=False,
        model=entries.label,
        inputs=_input_specs(entries),
        versions=tool_versions(named_handlers(tried).values()),
        check=check_result,
        operators=operators.operators,
        source=_source_lines(entries),
        build=None,
        not_built=None,
        kernels=(),
        shared_code={},
        timing=None,
        bench=None,
    )


def _with_native_result(result: CheckResult, native: TargetResult) -> CheckResult:
    """Replace the verdict of `native`, for which `check` asks only the compiler's registry, with that of a build."""
    targets = {name: native if name == "native" else target for name, target in result.targets.items()}
    return replace(result, targets=targets, ok=all(target.ok or target.skipped for target in targets.values()))


def _with_build_failure(report: Report, error: OpcarveError) -> Report:
    """Return the report with the reason why the model was not built."""
    if isinstance(error, UnservedError):
        return replace(report, not_built=NotBuilt("some calls have no native kernel", error.gaps))
    if not isinstance(error, VerificationError):
        return replace(report, not_built=NotBuilt(str(error)))
    divergence = error.verification.divergence
    problem = "; ".join(str(part) for part in (error.verification.problem, divergence) if part)
    gap = Gap(WHOLE_MODEL, "wrong", problem, "executed", divergence.sites if divergence else ())
    return replace(
        report,
        not_built=NotBuilt(f"the build differs from eager PyTorch: {problem}"),
        check=_with_native_result(report.check, TargetResult(False, "declared", (gap,))),
    )


def _total_work(entries: Entries, scratch: Path, threads: int) -> Work:
    """Return the work of one call of each entry."""
    flops: int | None = 0
    bytes_moved = 0
    for captured in entries.captured.values():
        _, work = run_forked(partial(outputs_and_work, captured), scratch, threads)
        flops = None if flops is None or work.flops is None else flops + work.flops
        bytes_moved += work.bytes
    return Work(flops, bytes_moved)


def _time_build(report: Report, entries: Entries, folder: Path, threads: int) -> Timing:
    """Time the build in `folder` and its kernels. The roofline is measured unless the report's benchmark has one."""
    if report.bench:
        work, roofline = report.bench.work, report.bench.roofline
    else:
        log.info("measuring the machine's roofline")
        work = _total_work(entries, folder.parent, threads)
        roofline = RooflineProbe(folder.parent / "roofline").roofline(work, threads)
    log.info("timing the kernels")
    feeds = {entry: named_values(inputs_of(captured)) for entry, captured in entries.captured.items()}
    with load(folder, threads) as network:
        milliseconds, runs = fastest_run(network, feeds)
        speeds = kernel_speeds(network, feeds, report.kernels)
    return Timing(
        processor=processor(),
        threads=threads,
        runs=runs,
        milliseconds=milliseconds,
        work=work,
        roofline=roofline,
        kernels=tuple(speeds),
    )


def gather_report(
    request: ModelRequest,
    *,
    targets: str | Iterable[str] | None,
    quick: bool,
    against: str | Sequence[str] | None,
    threads: int,
    precision: str,
    max_weights: int | str | None,
    samples: Samples | None,
) -> Report:
    """Return the report on a model. One that cannot be built is a finding, and only a user's mistake is an error."""
    # Mistakes are refused first, and not after minutes of work.
    check_counts(threads)
    is_quantised = arithmetic_of(precision, max_weights).is_quantised
    if against and is_quantised and (max_weights is not None or samples is not None):
        raise InputError("peers are compared at a --precision alone; drop the peers, or --max-weights and --samples")
    target_names = list(named_handlers(targets or ()))
    installed_peers(against or ())
    entries = capture_entries(request, check_names=check_entry_names)
    if samples is not None:
        load_samples(samples, entries.captured)
    benchmarked = entries.only("a comparison with peers") if against else None

    threads = threads or usable_cores()
    check_result = check(entries, targets=target_names, quick=quick, verbose=log.isEnabledFor(logging.DEBUG))
    report = _unbuilt_report(entries, check_result)
    if benchmarked and against:
        report = replace(report, bench=bench(benchmarked, against=against, threads=threads, precision=precision))

    libraries: list[CompilerMetrics] = []
    with tempfile.TemporaryDirectory(prefix="opcarve-report-") as scratch:
        folder = Path(scratch, "build")
        try:
            with recording_libraries(libraries.append):
                built = build(entries, out=folder, precision=precision, max_weights=max_weights, samples=samples)
        except OpcarveError as error:
            return _with_build_failure(report, error)
        check_result = _with_native_result(check_result, TargetResult(True, "executed"))
        report = replace(
            report,
            ok=check_result.ok,
            check=check_result,
            build=replace(built, folder=""),
            kernels=libraries[-1].kernels,
            shared_code=libraries[-1].shared_code,
        )
        return replace(report, timing=_time_build(report, entries, folder, threads))
