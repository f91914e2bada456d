"""This module prints the result of `opcarve metrics`: counters, kernels, weights and exceeded budgets."""

from collections.abc import Mapping, Sequence

from opcarve.common.records.metrics import CompilerMetrics, Excess, KernelCost, KernelGrowth, MetricsResult
from opcarve.common.records.weights import WeightInfo
from opcarve.render.formatting import abridged, counter_text
from opcarve.render.terminal import console, print_line, print_title, printable, table


def growth_line(growth: KernelGrowth) -> str:
    """Return a line that names a group of kernels, and says by how much each of their costs changed."""
    amounts = {
        "steps": growth.uses,
        "FLOPs": growth.flops,
        "bytes moved": growth.bytes_moved,
        "code bytes": growth.code_bytes,
    }
    changes = ", ".join(f"{amount:+,} {unit}" for unit, amount in amounts.items() if amount)
    return f"{abridged(growth.names)}  {abridged(growth.operators)}  {abridged(growth.sites)}  {changes}"


def _print_counters(compilers: Mapping[str, CompilerMetrics]) -> None:
    """Print a column for each compiler, without the counters that none of them has."""
    columns = [metrics.counters for metrics in compilers.values()]
    rows = []
    for name in columns[0]:
        values = [counters[name] for counters in columns]
        if any(value is not None for value in values):
            rows.append([name, *map(counter_text, values)])
    console().print(table(rows, ("counter", *compilers), right=range(1, len(columns) + 1)))


def _print_reasons_for_nulls(compiler: str, reasons: Mapping[str, str]) -> None:
    for reason in dict.fromkeys(reasons.values()):
        names = ", ".join(name for name in reasons if reasons[name] == reason)
        console().print(printable(f"null for {compiler}, since {reason}: {names}"), style="dim")


def _print_kernels(kernels: Sequence[KernelCost]) -> None:
    rows = []
    for kernel in kernels:
        costs = kernel.uses, kernel.flops, kernel.bytes_moved, kernel.code_bytes
        rows.append([kernel.name, *map(counter_text, costs), abridged(kernel.operators), abridged(kernel.sites)])
    header = "kernel", "steps", "FLOPs", "bytes moved", "code bytes", "operators", "lines"
    console().print("", table(rows, header, right=(1, 2, 3, 4)))


def _print_weights(weights: Sequence[WeightInfo]) -> None:
    rows = [
        (weight.name, weight.format, f"{weight.bytes:,}", f"{weight.error_share:.1%}", weight.note or "")
        for weight in weights
    ]
    console().print("", table(rows, ("weight", "format", "bytes", "share of the error", ""), right=(2, 3)))


def _print_excess(excess: Excess) -> None:
    value, limit = counter_text(excess.value), counter_text(excess.limit)
    print_line(f"\n{excess.compiler} {excess.name} is {value}, over {limit} ({excess.source})", style="bold red")
    for growth in excess.kernels:
        print_line(f"  {growth_line(growth)}")


def print_metrics(result: MetricsResult) -> None:
    """Print the compilers' counters side by side, then the details that the native compiler gives."""
    print_title(result.model)
    _print_counters(result.compilers)
    for compiler, metrics in result.compilers.items():
        _print_reasons_for_nulls(compiler, metrics.reasons)
    for metrics in result.compilers.values():
        if metrics.kernels:
            _print_kernels(metrics.kernels)
        if any(weight.error_share or weight.note for weight in metrics.weights):
            _print_weights(metrics.weights)
    for excess in result.exceeded:
        _print_excess(excess)
