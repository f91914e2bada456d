"""This module measures the runtimes on their artifacts, and gives each one's figures as a record."""

import statistics
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from opcarve.benchmarking.artifacts import Artifact
from opcarve.benchmarking.peer import Peer, Settings
from opcarve.benchmarking.processes import RuntimeProcess
from opcarve.benchmarking.reference import compare_outputs
from opcarve.benchmarking.rounds import Rotation
from opcarve.common.cache import versions
from opcarve.common.records.bench import RuntimeResult


def _unmeasured_result(peer: Peer, artifact: Artifact) -> RuntimeResult:
    """Return what is known of a runtime once its artifact has been prepared."""
    pin = "".join(versions(peer.distributions[0]))  # This is `name==version`, or empty if it is not installed.
    return RuntimeResult(
        version=pin.partition("==")[2],
        settings=artifact.settings,
        reason=artifact.reason,
        artifact_bytes=None if artifact.reason else sum(path.stat().st_size for path in artifact.files()),
        preparation_s=artifact.seconds,
        preparation_cpu_s=artifact.cpu_seconds,
        preparation_reused=artifact.reused,
    )


def _measured_result(process: RuntimeProcess, expected: Sequence[Any], precision: str) -> RuntimeResult:
    peer = process.peer
    footprint = process.footprint()
    round_ms = tuple(1000 * statistics.median(seconds) for seconds in process.rounds)
    all_seconds = np.concatenate(process.rounds)
    lower_quartile, upper_quartile = np.quantile(all_seconds, [0.25, 0.75])
    difference = compare_outputs(process.outputs(), expected)
    # A quantised runtime is not held to float32's tolerance, only to giving finite outputs of the right shapes.
    is_excused = peer.precision_for(precision) != "float32" and np.isfinite(difference.max_error)
    return replace(
        _unmeasured_result(peer, process.artifact),
        latency_ms=statistics.median(round_ms),
        spread_ms=1000 * float(upper_quartile - lower_quartile),
        round_ms=round_ms,
        runs=len(all_seconds),
        contention=process.contention,
        cold_start_ms=1000 * statistics.median(process.cold_starts),
        cold_starts=len(process.cold_starts),
        peak_rss_bytes=footprint.peak_rss_bytes,
        code_bytes=sum(map(peer.library_bytes, footprint.libraries)),
        max_error=difference.max_error,
        mismatch=None if is_excused else difference.problem,
        imports_torch=footprint.imports_torch,
    )


def measure_runtimes(
    artifacts: Mapping[Peer, Artifact],
    settings: Settings,
    rounds: int,
    *,
    inputs_file: Path,
    expected: Sequence[Any],
    verbose: bool = False,
) -> dict[str, RuntimeResult]:
    """Return each runtime's result by name. One that has no artifact, or fails on the way, has only a reason."""
    results = {peer.name: _unmeasured_result(peer, artifact) for peer, artifact in artifacts.items()}

    def record_result(process: RuntimeProcess) -> None:
        results[process.name] = _measured_result(process, expected, settings.precision)

    with ExitStack() as stack:
        rotation = Rotation(
            stack.enter_context(closing(RuntimeProcess(peer, artifact, settings.threads, inputs_file, verbose=verbose)))
            for peer, artifact in artifacts.items()
            if artifact.reason is None
        )
        rotation.run(rounds)
        rotation.for_all(record_result)
    for name, reason in rotation.reasons.items():
        results[name] = replace(results[name], reason=reason)
    return results
