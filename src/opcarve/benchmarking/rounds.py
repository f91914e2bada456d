"""The runtimes take turns, and each one's times become its result."""

import dataclasses
import logging
import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from opcarve.benchmarking.artifacts import Artifact
from opcarve.benchmarking.peer import Peer, Settings
from opcarve.benchmarking.processes import RuntimeProcess
from opcarve.benchmarking.reference import difference
from opcarve.common.cache import versions
from opcarve.common.records.bench import RuntimeResult
from opcarve.errors import OpcarveError
from opcarve.operators.vendors.reasons import tidy

log = logging.getLogger(__name__)

Item = TypeVar("Item")


def round_order(items: Sequence[Item], round_number: int) -> list[Item]:
    """A row of a Williams square: over the rounds, each item takes every place and follows every other equally."""
    count = len(items)
    offsets = [(place + 1) // 2 if place % 2 else -(place // 2) for place in range(count)]
    row = [items[(round_number + offset) % count] for offset in offsets]
    # An odd number of items needs the mirror image of the square as well.
    return row[::-1] if row and count % 2 and round_number // count % 2 else row


def _prepared(peer: Peer, artifact: Artifact) -> RuntimeResult:
    return RuntimeResult(
        version="".join(versions(peer.distributions[0])).partition("==")[2],
        settings=artifact.settings,
        reason=artifact.reason,
        artifact_bytes=None if artifact.reason else sum(path.stat().st_size for path in artifact.files()),
        preparation_s=artifact.seconds,
        preparation_cpu_s=artifact.cpu_seconds,
        preparation_reused=artifact.reused,
    )


def _measured(contestant: RuntimeProcess, expected: Sequence[Any], precision: str) -> RuntimeResult:
    peer, footprint = contestant.peer, contestant.footprint()
    round_ms = tuple(1000 * statistics.median(times) for times in contestant.rounds)
    latency_ms, times = statistics.median(round_ms), np.concatenate(contestant.rounds)
    error = difference(contestant.outputs(), expected)
    quantised = peer.precision_for(precision) != "float32"
    return dataclasses.replace(
        _prepared(peer, contestant.artifact),
        latency_ms=latency_ms,
        spread_ms=1000 * float(np.quantile(times, 0.75) - np.quantile(times, 0.25)),
        round_ms=round_ms,
        runs=len(times),
        contention=contestant.contention,
        cold_start_ms=1000 * statistics.median(contestant.cold_starts),
        cold_starts=len(contestant.cold_starts),
        peak_rss_bytes=footprint.peak_rss_bytes,
        code_bytes=sum(map(peer.library_bytes, footprint.libraries)),
        max_error=error.max_error,
        mismatch=None if quantised and np.isfinite(error.max_error) else error.problem,
        imports_torch=footprint.imports_torch,
    )


def compete(
    entries: Mapping[Peer, Artifact],
    settings: Settings,
    rounds: int,
    *,
    inputs_file: Path,
    expected: Sequence[Any],
    verbose: bool = False,
) -> dict[str, RuntimeResult]:
    """A result for every entry. A runtime that fails on the way gets a reason, and the others go on."""
    results = {peer.name: _prepared(peer, artifact) for peer, artifact in entries.items()}
    with ExitStack() as stack:
        field = [
            stack.enter_context(
                closing(RuntimeProcess(peer, artifact, settings.threads, inputs_file.parent, verbose=verbose))
            )
            for peer, artifact in entries.items()
            if artifact.reason is None
        ]

        def attempt(contestant: RuntimeProcess, step: Callable[[], None]) -> None:
            try:
                step()
            except OpcarveError as error:
                name = contestant.peer.name
                results[name] = dataclasses.replace(results[name], reason=tidy(str(error)))
                field.remove(contestant)
                contestant.close()

        def finish(contestant: RuntimeProcess) -> None:
            results[contestant.peer.name] = _measured(contestant, expected, settings.precision)

        for contestant in list(field):
            log.info("starting %s", contestant.peer.name)
            attempt(contestant, partial(contestant.start, inputs_file))
        log.info("timing")
        for round_number in range(rounds):
            for contestant in round_order(field, round_number):
                attempt(contestant, contestant.take_turn)
        for contestant in list(field):
            attempt(contestant, partial(finish, contestant))
    return results
