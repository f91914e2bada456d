"""This module times a build's runs, and each kernel within them, for `report`."""

import copy
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from opcarve.common.records.metrics import KernelCost
from opcarve.common.records.report import KernelSpeed
from opcarve.runtime import Entry, Network

_TIMING_SECONDS = 1.0
_MIN_RUNS = 3
_MAX_RUNS = 1000

Feeds = Mapping[str, Mapping[str, Any]]
"""Feeds hold the inputs of each entry by name. A run is one call of each entry, in turn."""


def _with_mutated_copied(entry: Entry, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
    return {**inputs, **{spec.name: copy.copy(inputs[spec.name]) for spec in entry.inputs if spec.mutated}}


def _fresh_feeds(network: Network, feeds: Feeds) -> Iterator[Feeds]:
    """Yield the feeds of one run after another. Every run starts from the same state, and so takes the same steps."""
    deadline = time.perf_counter() + _TIMING_SECONDS
    for run in range(_MAX_RUNS):
        if run >= _MIN_RUNS and time.perf_counter() > deadline:
            return
        network.reset()
        yield {name: _with_mutated_copied(network.entries[name], inputs) for name, inputs in feeds.items()}


def _run(network: Network, feeds: Feeds) -> None:
    for name, inputs in feeds.items():
        network.entries[name].run(inputs)


def fastest_run(network: Network, feeds: Feeds) -> tuple[float, int]:
    """Return the milliseconds of the fastest run, and the number of runs."""
    seconds = []
    for run_feeds in _fresh_feeds(network, feeds):
        start = time.perf_counter()
        _run(network, run_feeds)
        seconds.append(time.perf_counter() - start)
    return 1000 * min(seconds), len(seconds)


def _fastest_steps(network: Network, feeds: Feeds) -> dict[tuple[int, int], float]:
    """Return the least seconds of each step, keyed by its position in the run and its number: a loop repeats steps."""
    step_ends: list[tuple[int, float]] = []
    fastest: dict[tuple[int, int], float] = {}
    network.observe(lambda step, _: step_ends.append((step, time.perf_counter())))
    try:
        for run_feeds in _fresh_feeds(network, feeds):
            step_ends.clear()
            start = time.perf_counter()
            _run(network, run_feeds)
            for position, (step, end) in enumerate(step_ends):
                seconds = end - start
                fastest[position, step] = min(seconds, fastest.get((position, step), seconds))
                start = end
    finally:
        network.observe(None)
    return fastest


def _speed(kernel: KernelCost, step_seconds: list[float]) -> KernelSpeed:
    """Return a kernel's speed, with its costs scaled from the steps that it serves to those that the run took."""
    steps = len(step_seconds)
    return KernelSpeed(
        name=kernel.name,
        kind=kernel.kind,
        steps=steps,
        milliseconds=1000 * sum(step_seconds),
        flops=None if kernel.flops is None else kernel.flops * steps // kernel.uses,
        bytes_moved=kernel.bytes_moved * steps // kernel.uses,
    )


def kernel_speeds(network: Network, feeds: Feeds, kernels: Iterable[KernelCost]) -> list[KernelSpeed]:
    """Return the speeds of the kernels that a run reaches, slowest first."""
    seconds_by_kernel = defaultdict(list)
    for (_, step), seconds in _fastest_steps(network, feeds).items():
        seconds_by_kernel[network.manifest["steps"][step]].append(seconds)
    speeds = [_speed(kernel, seconds_by_kernel[kernel.name]) for kernel in kernels if kernel.name in seconds_by_kernel]
    return sorted(speeds, key=lambda speed: speed.milliseconds, reverse=True)
