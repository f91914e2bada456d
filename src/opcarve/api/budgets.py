"""This module finds what grew between two results of `metrics`, and which counters pass the limits that CI sets."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from opcarve.common.byte_sizes import parse_size
from opcarve.common.records.diff import MetricsDiff
from opcarve.common.records.metrics import (
    KIND,
    CompilerMetrics,
    CounterChange,
    Excess,
    KernelCost,
    KernelGrowth,
    MetricsResult,
)
from opcarve.errors import InputError

Limits = Mapping[str, float | str] | Iterable[str] | None
"""Limits are given as `{"code_bytes": "200kB"}` or as `["code_bytes=200kB"]`."""

COST_COUNTERS = {
    "generated_kernel_count": "uses",
    "num_bytes_accessed": "bytes_moved",
    "cpp_to_dtype_count": None,
    "flops": "flops",
    "text_bytes": "code_bytes",
    "code_bytes": "code_bytes",
    "weight_bytes": None,
    "arena_bytes": None,
}
"""A baseline limits these counters, since only their growth is a cost. Each maps to the kernels' figure behind it."""
KERNEL_FIGURES = ("uses", "flops", "bytes_moved", "code_bytes")

_LIMIT = re.compile(r"\s*(?P<name>[\w.]+)\s*<?=(?P<value>.*)", re.DOTALL)
_LARGEST_NUMBER = 1e300
_LARGEST_KERNELS_NAMED = 5


def is_number(value: Any) -> bool:
    """Return whether a value can be compared with a limit, as NaN and an integer too large for a float cannot."""
    return isinstance(value, int | float) and abs(value) < _LARGEST_NUMBER


def parse_limits(limits: Limits) -> dict[str, float]:
    """Return the value of each limit by its counter's name, with units such as `kB` multiplied out."""
    if isinstance(limits, str):
        texts = [limits]
    elif isinstance(limits, Mapping):
        texts = [f"{name}={value}" for name, value in limits.items()]
    else:
        texts = list(limits or ())
    parsed = {}
    for text in texts:
        match = _LIMIT.fullmatch(text)
        if not match or (value := parse_size(match["value"])) is None:
            raise InputError(
                f"--max {text} is not NAME=VALUE; write it as code_bytes=200kB or generated_kernel_count=12"
            )
        parsed[match["name"]] = value
    return parsed


def _totals(kernels: Iterable[KernelCost]) -> dict[str, int]:
    totals = dict.fromkeys(KERNEL_FIGURES, 0)
    for kernel in kernels:
        for figure in KERNEL_FIGURES:
            totals[figure] += getattr(kernel, figure) or 0
    return totals


def _growth(before: Sequence[KernelCost], after: Sequence[KernelCost]) -> KernelGrowth | None:
    """Return the change in a group of kernels that compute the same thing, or None if their costs are the same."""
    # A kernel whose figures are unchanged cancels out, so that only the others are named.
    removed, added = list(before), []
    for kernel in after:
        unchanged = next((earlier for earlier in removed if _totals([earlier]) == _totals([kernel])), None)
        if unchanged:
            removed.remove(unchanged)
        else:
            added.append(kernel)
    totals_before, totals_after = _totals(removed), _totals(added)
    if totals_before == totals_after:
        return None
    named = added or removed
    return KernelGrowth(
        names=tuple(kernel.name for kernel in named),
        operators=named[0].operators,
        sites=tuple(dict.fromkeys(site for kernel in named for site in kernel.sites)),
        **{figure: totals_after[figure] - totals_before[figure] for figure in KERNEL_FIGURES},
    )


def _by_computation(kernels: Iterable[KernelCost]) -> dict[tuple[str, tuple[str, ...]], list[KernelCost]]:
    groups: dict[tuple[str, tuple[str, ...]], list[KernelCost]] = {}
    for kernel in kernels:
        groups.setdefault((kernel.kind, kernel.operators), []).append(kernel)
    return groups


def _kernel_changes(before: Iterable[KernelCost], after: Iterable[KernelCost]) -> list[KernelGrowth]:
    """Return how the kernels changed. They are matched by what they compute, since an edit renumbers them."""
    old, new = _by_computation(before), _by_computation(after)
    changes = (_growth(old.get(computation, []), new.get(computation, [])) for computation in old | new)
    return [change for change in changes if change]


def _numeric_counters(metrics: CompilerMetrics) -> dict[str, float]:
    return {name: value for name, value in metrics.counters.items() if is_number(value)}


def _counter_changes(compiler: str, old: CompilerMetrics, new: CompilerMetrics) -> Iterator[CounterChange]:
    before, after = _numeric_counters(old), _numeric_counters(new)
    for name in old.counters | new.counters:
        if before.get(name) != after.get(name):
            yield CounterChange(compiler, name, before.get(name), after.get(name))


def compare_results(old: MetricsResult, new: MetricsResult, old_path: str, new_path: str) -> MetricsDiff:
    """Return the counters and the kernels that differ between two saved results."""
    counters: list[CounterChange] = []
    kernels: list[KernelGrowth] = []
    absent = CompilerMetrics({}, {})
    for compiler in old.compilers | new.compilers:
        before, after = old.compilers.get(compiler, absent), new.compilers.get(compiler, absent)
        counters += _counter_changes(compiler, before, after)
        kernels += _kernel_changes(before.kernels, after.kernels)
    return MetricsDiff(
        kind=KIND,
        before=old_path,
        after=new_path,
        same=not (counters or kernels),
        counters=tuple(counters),
        kernels=tuple(kernels),
    )


def _kernels_to_blame(
    counter: str, metrics: CompilerMetrics, baseline: CompilerMetrics | None
) -> tuple[KernelGrowth, ...]:
    """Return the kernels that have added to a counter since the baseline or, if none has, its largest few."""
    figure_of = attrgetter(COST_COUNTERS.get(counter) or ("code_bytes" if "code" in counter else "bytes_moved"))
    if baseline:
        changes = _kernel_changes(baseline.kernels, metrics.kernels)
        if grown := [change for change in changes if figure_of(change) > 0]:
            return tuple(sorted(grown, key=figure_of, reverse=True))
    whole_kernels = filter(None, (_growth([], [kernel]) for kernel in metrics.kernels))
    return tuple(sorted(whole_kernels, key=figure_of, reverse=True)[:_LARGEST_KERNELS_NAMED])


class _Counter(NamedTuple):
    compiler: str
    name: str


class _Bound(NamedTuple):
    limit: float
    source: str


def _counters_named(name: str, compilers: Mapping[str, CompilerMetrics]) -> list[_Counter]:
    """Return the counters that `--max` means by NAME, for every compiler, or by COMPILER.NAME."""
    counters = [
        _Counter(compiler, counter) for compiler, metrics in compilers.items() for counter in _numeric_counters(metrics)
    ]
    matches = [counter for counter in counters if name in (counter.name, f"{counter.compiler}.{counter.name}")]
    if not matches:
        choices = ", ".join(dict.fromkeys(counter.name for counter in counters))
        raise InputError(f"--max: {name} is not a number that {' or '.join(compilers)} reports; choose from {choices}")
    return matches


def excesses(
    compilers: Mapping[str, CompilerMetrics],
    limits: Mapping[str, float],
    baseline: MetricsResult | None,
    baseline_path: str,
) -> tuple[Excess, ...]:
    """Return the counters that pass a limit or the baseline. One that has a limit may grow up to it."""
    baselines = baseline.compilers if baseline else {}
    bounds = {}
    for compiler in compilers:
        earlier_counters = baselines[compiler].counters if compiler in baselines else {}
        for name in COST_COUNTERS:
            if earlier_counters.get(name) is not None:
                bounds[_Counter(compiler, name)] = _Bound(earlier_counters[name], baseline_path)
    for name, limit in limits.items():
        bounds |= dict.fromkeys(_counters_named(name, compilers), _Bound(limit, "--max"))

    exceeded = []
    for (compiler, name), (limit, source) in bounds.items():
        value = compilers[compiler].counters.get(name)
        if value is not None and value > limit:
            kernels = _kernels_to_blame(name, compilers[compiler], baselines.get(compiler))
            exceeded.append(Excess(compiler, name, value, limit, source, kernels))
    return tuple(exceeded)
