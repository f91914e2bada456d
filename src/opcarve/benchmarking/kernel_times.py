"""How long each kernel of a build takes."""

import copy
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from opcarve.common.records.metrics import KernelCost
from opcarve.common.records.report import KernelSpeed
from opcarve.runtime import Entry, Network

SECONDS = 1.0
FEWEST_RUNS = 3
MOST_RUNS = 1000

Feeds = Mapping[str, Mapping[str, Any]]
"""The inputs of each entry. A run is one call of each, in turn."""


def _turns(network: Network, feeds: Feeds) -> Iterator[Feeds]:
    """The inputs of each run. Every run starts from the same state, and so takes the same steps."""
    end = time.perf_counter() + SECONDS
    for run in range(MOST_RUNS):
        if run >= FEWEST_RUNS and time.perf_counter() > end:
            return
        network.reset()
        yield {name: _own_copies(network.entries[name], inputs) for name, inputs in feeds.items()}


def _own_copies(entry: Entry, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
    return {**inputs, **{port.name: copy.copy(inputs[port.name]) for port in entry.inputs if port.mutated}}


def _run(network: Network, feeds: Feeds) -> None:
    for name, inputs in feeds.items():
        network.entries[name].run(inputs)


def fastest_run(network: Network, feeds: Feeds) -> tuple[float, int]:
    """Its milliseconds, and how many runs there were."""
    seconds = []
    for inputs in _turns(network, feeds):
        start = time.perf_counter()
        _run(network, inputs)
        seconds.append(time.perf_counter() - start)
    return 1000 * min(seconds), len(seconds)


def _fastest_steps(network: Network, feeds: Feeds) -> dict[tuple[int, int], float]:
    """Seconds by place in the run and step."""
    ends: list[tuple[int, float]] = []
    fastest: dict[tuple[int, int], float] = {}
    network.observe(lambda step, _: ends.append((step, time.perf_counter())))
    try:
        for inputs in _turns(network, feeds):
            ends.clear()
            start = time.perf_counter()
            _run(network, inputs)
            for place, (step, end) in enumerate(ends):
                fastest[place, step] = min(end - start, fastest.get((place, step), end - start))
                start = end
    finally:
        network.observe(None)
    return fastest


def kernel_speeds(network: Network, feeds: Feeds, kernels: Iterable[KernelCost]) -> list[KernelSpeed]:
    """The kernels that a run reaches, slowest first."""
    seconds = defaultdict(list)
    for (_, step), least in _fastest_steps(network, feeds).items():
        seconds[network.manifest["steps"][step]].append(least)
    speeds = []
    for kernel in kernels:
        if steps := len(seconds[kernel.name]):
            flops = kernel.flops and kernel.flops * steps // kernel.uses
            moved = kernel.bytes_moved * steps // kernel.uses
            speeds.append(
                KernelSpeed(
                    name=kernel.name,
                    kind=kernel.kind,
                    steps=steps,
                    milliseconds=1000 * sum(seconds[kernel.name]),
                    flops=flops,
                    bytes_moved=moved,
                )
            )
    return sorted(speeds, key=lambda each: -each.milliseconds)
