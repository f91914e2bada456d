"""What `report` finds out: one capture of the model, checked, built, timed and compared."""

import dataclasses
import logging
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch

import opcarve
from opcarve import extras
from opcarve.api.bench import bench, check_counts
from opcarve.api.build import build, check_precision
from opcarve.api.check import check
from opcarve.api.ops import ops
from opcarve.benchmarking.forked import in_a_copy
from opcarve.benchmarking.inputs import inputs_of
from opcarve.benchmarking.kernel_times import fastest_run, kernel_speeds
from opcarve.benchmarking.machine import Limits, processor, usable_cores
from opcarve.benchmarking.peer import parse_peers
from opcarve.benchmarking.reference import reference
from opcarve.capture.model import Captured, Model, capture
from opcarve.capture.sites import quoted_line
from opcarve.capture.sizes import Dynamic, Shapes
from opcarve.checking.targets import named_handlers
from opcarve.compare import dtype_name
from opcarve.errors import OpcarveError, UnservedError, VerificationError
from opcarve.native import costs
from opcarve.records.bench import BenchResult
from opcarve.records.build import BuildResult
from opcarve.records.check import WHOLE_MODEL, CheckResult, TargetResult
from opcarve.records.metrics import CompilerMetrics, KernelCost
from opcarve.records.ops import ModelOperators
from opcarve.records.report import NotBuilt, Report, SourceLine, Timing
from opcarve.records.verdicts import Gap
from opcarve.runtime import load

log = logging.getLogger(__name__)


def _source(captured: Captured) -> tuple[SourceLine, ...]:
    calls = {(call.site.file, call.site.line): call for call in captured.calls}
    return tuple(
        SourceLine(file, line, text)
        for (file, line), call in calls.items()
        if file and line and (text := quoted_line(call.node.meta.get("stack_trace"), call.site))
    )


def _inputs(captured: Captured) -> dict[str, str]:
    return {
        name: f"{dtype_name(leaf)}{list(leaf.shape)}"
        for name, leaf in captured.inputs.items()
        if isinstance(leaf, torch.Tensor)
    }


def _measured_build(captured: Captured, folder: Path, precision: str) -> tuple[BuildResult, CompilerMetrics]:
    libraries: list[CompilerMetrics] = []
    costs.listeners.append(libraries.append)
    try:
        built = build(captured, out=folder, precision=precision)
    finally:
        costs.listeners.remove(libraries.append)
    # An earlier library is one that failed verification and was compiled again.
    return dataclasses.replace(built, folder=""), libraries[-1]


def _with_native(checked: CheckResult, native: TargetResult) -> CheckResult:
    """A build that was run says more than the compiler's registry, which is all that `check` asks."""
    targets = {name: native if name == "native" else each for name, each in checked.targets.items()}
    return dataclasses.replace(checked, targets=targets, ok=all(each.ok or each.skipped for each in targets.values()))


def _timing(
    captured: Captured, folder: Path, kernels: Iterable[KernelCost], threads: int, compared: BenchResult | None
) -> Timing:
    if compared:
        work, roofline = compared.work, compared.roofline
    else:
        log.info("measuring the machine")
        work = in_a_copy(partial(reference, captured), folder.parent, threads)[1]
        roofline = Limits(folder.parent / "roofline").roofline(work, threads)
    log.info("timing the kernels")
    feeds = {each.name: each.value for each in inputs_of(captured) if each.variable}
    with load(folder, threads) as network:
        milliseconds, runs = fastest_run(network, feeds)
        speeds = kernel_speeds(network, feeds, kernels)
    return Timing(processor(), threads, runs, milliseconds, work, roofline, tuple(speeds))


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
    shapes: Shapes,
    dynamic: Dynamic,
) -> Report:
    """With no peers in `against`, nothing is benchmarked. A model that cannot be built is a finding, not an error."""
    # Mistakes are refused now, and not after minutes of work.
    check_counts(threads)
    check_precision(precision)
    names = list(named_handlers(targets or ()))
    for peer in parse_peers(against) if against else ():
        if peer.extra:
            extras.require(peer.extra, f"the peer {peer.name}")

    captured = capture(model, args, kwargs, shapes=shapes, dynamic=dynamic)
    checked = check(captured, targets=names, quick=quick, verbose=log.isEnabledFor(logging.DEBUG))
    threads = threads or usable_cores()
    compared = bench(captured, against=against, threads=threads, precision=precision) if against else None
    built = not_built = timing = None
    library = CompilerMetrics({}, {})
    with tempfile.TemporaryDirectory(prefix="opcarve-report-") as scratch:
        folder = Path(scratch, "build")
        try:
            built, library = _measured_build(captured, folder, precision)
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
            timing = _timing(captured, folder, library.kernels, threads, compared)
    return Report(
        ok=checked.ok and built is not None,
        model=captured.label,
        inputs=_inputs(captured),
        versions={"opcarve": opcarve.__version__, "torch": str(torch.__version__)},
        check=checked,
        operators=cast(ModelOperators, ops(captured)).operators,
        source=_source(captured),
        build=built,
        not_built=not_built,
        kernels=library.kernels,
        shared_code=library.shared_code,
        timing=timing,
        bench=compared,
    )
