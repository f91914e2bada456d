"""This module prints the tables of `opcarve bench`, for a model and for a task."""

from collections.abc import Iterator, Mapping, Sequence

from opcarve.common.records.bench import (
    MAX_CONTENTION,
    OURS,
    BenchResult,
    RuntimeResult,
    TaskBenchResult,
    TaskRuntimeResult,
)
from opcarve.render.formatting import byte_size, counted, duration
from opcarve.render.terminal import console, print_line, print_title, table

_Row = dict[str, str]
"""A row maps the heading of each column to its cell."""


def _print_table(rows: Sequence[_Row]) -> None:
    if rows:
        header = list(rows[0])
        console().print(table((list(row.values()) for row in rows), header, right=range(1, len(header))))


def _warnings(runtimes: Mapping[str, RuntimeResult | TaskRuntimeResult]) -> Iterator[str]:
    """Say which runtimes have no figures, and whose figures a busy machine has spoilt."""
    disturbed = []
    for name, runtime in runtimes.items():
        if runtime.reason:
            yield f"{name} was not measured: {runtime.reason}"
        if (runtime.contention or 0) > MAX_CONTENTION:
            disturbed.append(f"{name} {runtime.contention:.0%}")
    if disturbed:
        shares = ", ".join(disturbed)
        yield f"unreliable: threads waited for a core ({shares}); stop other work, or give fewer --threads"


def _model_row(name: str, runtime: RuntimeResult, our_latency_ms: float | None) -> _Row:
    assert runtime.latency_ms
    reused_mark = "*" if runtime.preparation_reused else ""
    return {
        "": name,
        "latency": duration(runtime.latency_ms),
        "spread": f"{(runtime.spread_ms or 0) / runtime.latency_ms:.0%}",
        "vs ours": f"{runtime.latency_ms / our_latency_ms:.2f}×" if our_latency_ms else "",
        "roofline": "" if runtime.roofline_share is None else f"{runtime.roofline_share:.0%}",
        "cold start": duration(runtime.cold_start_ms or 0),
        "memory": byte_size(runtime.peak_rss_bytes or 0),
        "code": byte_size(runtime.code_bytes or 0),
        "error": f"{runtime.max_error:.1e}" if runtime.max_error else "0",
        "prepare": duration(1000 * (runtime.preparation_s or 0)) + reused_mark,
    }


def _model_notes(result: BenchResult) -> Iterator[str]:
    yield from _warnings(result.runtimes)
    for name, runtime in result.runtimes.items():
        if runtime.mismatch:
            yield f"{name} differs from eager in {runtime.mismatch}"
    if any(runtime.preparation_reused and not runtime.reason for runtime in result.runtimes.values()):
        yield "* kept from an earlier run"
    roofline = result.roofline
    limits = f"{roofline.peak_gflops:.0f} GFLOPS at peak, {roofline.memory_gb_per_s:.1f} GB/s from memory"
    if roofline.precision_peak_gflops is not None:
        limits += f", {roofline.precision_peak_gflops:.0f} G operations a second in {result.precision}"
    yield f"{result.processor}: {limits}"
    if roofline.floor_ms is not None:
        work = f"{(result.work.flops or 0) / 1e9:.3g} GFLOP and {byte_size(result.work.bytes)}"
        kind = "roofline" if result.precision == "float32" else "float32 roofline"
        yield f"the {kind} for this model's {work} is {duration(roofline.floor_ms)}"


def print_bench(result: BenchResult) -> None:
    """Print a row for each runtime that was measured, then what qualifies the figures."""
    print_title(f"{result.model}, {result.precision}, {counted(result.threads, 'thread')}")
    our_latency_ms = result.runtimes[OURS].latency_ms
    measured = {name: runtime for name, runtime in result.runtimes.items() if not runtime.reason}
    _print_table([_model_row(name, runtime, our_latency_ms) for name, runtime in measured.items()])
    for note in _model_notes(result):
        print_line(note)


def _task_row(name: str, result: TaskBenchResult) -> _Row:
    runtime, our_rate = result.runtimes[name], result.runtimes[OURS].per_second
    assert runtime.per_second
    row = {
        "": name,
        f"{result.unit}/s": f"{runtime.per_second:,.1f}",
        "vs ours": f"{our_rate / runtime.per_second:.2f}×" if our_rate else "",
    }
    if any(other.first_token_ms is not None for other in result.runtimes.values()):
        row["first token"] = "" if runtime.first_token_ms is None else duration(runtime.first_token_ms)
    row["cold start"] = duration(runtime.cold_start_ms or 0)
    row["memory"] = byte_size(runtime.peak_rss_bytes or 0)
    row["difference"] = "" if runtime.difference is None else f"{runtime.difference:.2g}"
    return row


def print_task_bench(result: TaskBenchResult) -> None:
    """Print a row for each runtime that did the task, then what the figures mean."""
    print_title(f"{result.model}, {result.task}, {result.precision}, {counted(result.threads, 'thread')}")
    _print_table([_task_row(name, result) for name, runtime in result.runtimes.items() if not runtime.reason])
    for warning in _warnings(result.runtimes):
        print_line(warning)
    print_line(f"the difference is {result.difference}, against {result.reference} in float32")
    print_line(f"{result.processor}: {result.amount:,.0f} {result.unit} in each turn")
