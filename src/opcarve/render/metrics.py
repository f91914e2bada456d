"""Compilers' figures side by side, and the native kernels."""

from collections.abc import Iterable
from typing import Any

from opcarve.common.records.metrics import KernelGrowth, MetricsResult
from opcarve.render.terminal import console, printable, table


def figure(value: Any) -> str:
    if isinstance(value, list):
        return f"{len(value):,} listed"
    return "null" if value is None else f"{value:,}".removesuffix(".0")


def brief(items: Iterable[object], most: int = 5) -> str:
    names = list(dict.fromkeys(str(each).removeprefix("aten::") for each in items))
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def growth_line(growth: KernelGrowth) -> str:
    amounts = {
        "steps": growth.uses,
        "FLOPs": growth.flops,
        "bytes moved": growth.bytes_moved,
        "code bytes": growth.code_bytes,
    }
    changes = ", ".join(f"{amount:+,} {unit}" for unit, amount in amounts.items() if amount)
    return f"{brief(growth.names)}  {brief(growth.operators)}  {brief(growth.sites)}  {changes}"


def print_metrics(result: MetricsResult) -> None:
    out, columns = console(), list(result.compilers.values())
    out.print(printable(result.model), style="bold", soft_wrap=True)
    known = [name for name in columns[0].counters if any(each.counters[name] is not None for each in columns)]
    rows = [(name, *(figure(each.counters[name]) for each in columns)) for name in known]
    out.print(table(rows, ("counter", *result.compilers), right=range(1, len(columns) + 1)))
    for compiler, metrics in result.compilers.items():
        for reason in dict.fromkeys(metrics.reasons.values()):
            names = ", ".join(name for name, why in metrics.reasons.items() if why == reason)
            out.print(printable(f"null for {compiler}, since {reason}: {names}"), style="dim")
    if kernels := [kernel for each in columns for kernel in each.kernels]:
        cells = [
            (k.name, *map(figure, (k.uses, k.flops, k.bytes_moved, k.code_bytes)), brief(k.operators), brief(k.sites))
            for k in kernels
        ]
        header = "kernel", "steps", "FLOPs", "bytes moved", "code bytes", "operators", "lines"
        out.print("", table(cells, header, right=(1, 2, 3, 4)))
    weights = [weight for each in columns for weight in each.weights]
    if any(weight.error_share or weight.note for weight in weights):
        stored = [(w.name, w.format, figure(w.bytes), f"{w.error_share:.1%}", w.note or "") for w in weights]
        out.print("", table(stored, ("weight", "format", "bytes", "share of the error", ""), right=(2, 3)))
    for excess in result.exceeded:
        passed = (
            f"{excess.compiler} {excess.name} is {figure(excess.value)}, over {figure(excess.limit)} ({excess.source})"
        )
        out.print(printable(f"\n{passed}"), style="bold red", soft_wrap=True)
        for growth in excess.kernels:
            out.print(printable(f"  {growth_line(growth)}"), soft_wrap=True)
