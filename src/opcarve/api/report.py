"""What `report` finds out: one capture of the model, checked, built, timed and compared."""

import dataclasses
import logging
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch

from opcarve.api.bench import bench, check_counts
from opcarve.api.build import arithmetic_of, build
from opcarve.api.check import check
from opcarve.api.ops import ops
from opcarve.api.recordings import recording_libraries
from opcarve.benchmarking.forked import run_forked
from opcarve.benchmarking.inputs import inputs_of
from opcarve.benchmarking.kernel_times import fastest_run, kernel_speeds
from opcarve.benchmarking.machine import processor, usable_cores
from opcarve.benchmarking.peer import installed_peers
from opcarve.benchmarking.reference import outputs_and_work
from opcarve.benchmarking.roofline import RooflineProbe
from opcarve.capture.model import Entries, Model
from opcarve.capture.pipeline import capture_entries
from opcarve.capture.request import ModelRequest
from opcarve.capture.sites import quoted_line
from opcarve.capture.sizes import Dynamic, Shapes
from opcarve.common.compare import dtype_name
from opcarve.common.records.bench import BenchResult, Work
from opcarve.common.records.build import BuildResult
from opcarve.common.records.check import WHOLE_MODEL, CheckResult, TargetResult
from opcarve.common.records.manifest import qualified_name
from opcarve.common.records.metrics import CompilerMetrics, KernelCost
from opcarve.common.records.ops import ModelOperators
from opcarve.common.records.report import NotBuilt, Report, SourceLine, Timing
from opcarve.common.records.verdicts import Gap
from opcarve.errors import InputError, OpcarveError, UnservedError, VerificationError
from opcarve.native.emit.names import check_entry_names
from opcarve.operators.checking.targets import named_handlers, tool_versions
from opcarve.reference.user_samples import Samples, load_samples
from opcarve.runtime import load

log = logging.getLogger(__name__)


def _source(entries: Entries) -> tuple[SourceLine, ...]:
    calls = {(call.site.file, call.site.line): call for call in entries.calls}
    return tuple(
        SourceLine(file, line, text)
        for (file, line), call in calls.items()
        if file and line and (text := quoted_line(call.node.meta.get("stack_trace"), call.site))
    )


def _inputs(entries: Entries) -> dict[str, str]:
    return {
        qualified_name(entry, name): f"{dtype_name(leaf)}{list(leaf.shape)}"
        for entry, captured in entries.captured.items()
        for name, leaf in captured.inputs.items()
        if isinstance(leaf, torch.Tensor)
    }


def _measured_build(make: Callable[[], BuildResult]) -> tuple[BuildResult, CompilerMetrics]:
    libraries: list[CompilerMetrics] = []
    with recording_libraries(libraries.append):
        built = make()
    return dataclasses.replace(built, folder=""), libraries[-1]


def _with_native(checked: CheckResult, native: TargetResult) -> CheckResult:
    """A build that was run says more than the compiler's registry, which is all that `check` asks."""
    targets = {name: native if name == "native" else each for name, each in checked.targets.items()}
    return dataclasses.replace(checked, targets=targets, ok=all(each.ok or each.skipped for each in targets.values()))


def _timing(
    entries: Entries, folder: Path, kernels: Iterable[KernelCost], threads: int, compared: BenchResult | None
) -> Timing:
    if compared:
        work, roofline = compared.work, compared.roofline
    else:
        log.info("measuring the machine")
        works = [
            run_forked(partial(outputs_and_work, each), folder.parent, threads)[1] for each in entries.captured.values()
        ]
        flops = [each.flops for each in works]
        work = Work(None if None in flops else sum(filter(None, flops)), sum(each.bytes for each in works))
        roofline = RooflineProbe(folder.parent / "roofline").roofline(work, threads)
    log.info("timing the kernels")
    feeds = {
        entry: {each.name: each.value for each in inputs_of(captured) if each.is_variable}
        for entry, captured in entries.captured.items()
    }
    with load(folder, threads) as network:
        milliseconds, runs = fastest_run(network, feeds)
        speeds = kernel_speeds(network, feeds, kernels)
    return Timing(
        processor=processor(),
        threads=threads,
        runs=runs,
        milliseconds=milliseconds,
        work=work,
        roofline=roofline,
        kernels=tuple(speeds),
    )


def gather(
    model: Model,
    args: Sequence[Any] | torch.Tensor | None,
    kwargs: Mapping[str, Any] | None,
    *,
    targets: str | Iterable[str] | None,
    quick: bool,
    against: str | Sequence[str] | None,
    threads: int,
    precision: str,
    max_weights: int | str | None,
    samples: Samples | None,
    shapes: Shapes,
    dynamic: Dynamic,
    entry: str | None,
) -> Report:
    """With no peers in `against`, nothing is benchmarked. A model that cannot be built is a finding, not an error."""
    # Mistakes are refused now, and not after minutes of work.
    check_counts(threads)
    if arithmetic_of(precision, max_weights).is_quantised and against and (max_weights, samples) != (None, None):
        raise InputError("peers are compared at a --precision alone; drop the peers, or --max-weights and --samples")
    names = list(named_handlers(targets or ()))
    installed_peers(against or ())

    entries = capture_entries(ModelRequest(model, args, kwargs, shapes, dynamic, entry), check_names=check_entry_names)
    if samples is not None:
        load_samples(samples, entries.captured)  # A bad file is the user's mistake, and no finding about the model.
    benchmarked = entries.only("a comparison with peers") if against else None
    checked = check(entries, targets=names, quick=quick, verbose=log.isEnabledFor(logging.DEBUG))
    threads = threads or usable_cores()
    compared = (
        bench(benchmarked, against=against, threads=threads, precision=precision) if benchmarked and against else None
    )
    built = not_built = timing = None
    library = CompilerMetrics({}, {})
    with tempfile.TemporaryDirectory(prefix="opcarve-report-") as scratch:
        folder = Path(scratch, "build")
        make = partial(build, entries, out=folder, precision=precision, max_weights=max_weights, samples=samples)
        try:
            built, library = _measured_build(make)
        except UnservedError as error:
            not_built = NotBuilt("some calls have no native kernel", error.gaps)
        except VerificationError as error:
            divergence = error.verification.divergence
            problem = "; ".join(str(part) for part in (error.verification.problem, divergence) if part)
            not_built = NotBuilt(f"the build differs from eager PyTorch: {problem}")
            gap = Gap(WHOLE_MODEL, "wrong", problem, "executed", divergence.sites if divergence else ())
            checked = _with_native(checked, TargetResult(False, "declared", (gap,)))
        except OpcarveError as error:
            not_built = NotBuilt(str(error))
        else:
            checked = _with_native(checked, TargetResult(True, "executed"))
            timing = _timing(entries, folder, library.kernels, threads, compared)
    return Report(
        ok=checked.ok and built is not None,
        model=entries.label,
        inputs=_inputs(entries),
        versions=tool_versions(
            named_handlers(name for name, result in checked.targets.items() if not result.skipped).values()
        ),
        check=checked,
        operators=cast(ModelOperators, ops(entries)).operators,
        source=_source(entries),
        build=built,
        not_built=not_built,
        kernels=library.kernels,
        shared_code=library.shared_code,
        timing=timing,
        bench=compared,
    )
