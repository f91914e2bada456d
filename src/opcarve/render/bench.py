"""A benchmark's table in the terminal."""

from collections.abc import Mapping

from opcarve.common.records.bench import (
    MAX_CONTENTION,
    OURS,
    BenchResult,
    RuntimeResult,
    TaskBenchResult,
    TaskRuntimeResult,
)
from opcarve.render.terminal import byte_size, console, printable, table

_HEADER = ("", "latency", "spread", "vs ours", "roofline", "cold start", "memory", "code", "error", "prepare")


def duration(milliseconds: float) -> str:
    if milliseconds >= 999.5:
        return f"{milliseconds / 1000:.1f} s"
    return f"{milliseconds:.3g} ms" if milliseconds >= 0.9995 else f"{milliseconds * 1000:.3g} µs"


def _row(name: str, runtime: RuntimeResult, ours_ms: float | None) -> tuple[str, ...]:
    assert runtime.latency_ms
    return (
        name,
        duration(runtime.latency_ms),
        f"{(runtime.spread_ms or 0) / runtime.latency_ms:.0%}",
        f"{runtime.latency_ms / ours_ms:.2f}×" if ours_ms else "",
        "" if runtime.roofline_share is None else f"{runtime.roofline_share:.0%}",
        duration(runtime.cold_start_ms or 0),
        byte_size(runtime.peak_rss_bytes or 0),
        byte_size(runtime.code_bytes or 0),
        f"{runtime.max_error:.1e}" if runtime.max_error else "0",
        duration(1000 * (runtime.preparation_s or 0)) + ("*" if runtime.preparation_reused else ""),
    )


def _threads(count: int) -> str:
    return "1 thread" if count == 1 else f"{count} threads"


def _warnings(runtimes: Mapping[str, RuntimeResult | TaskRuntimeResult]) -> list[str]:
    notes = [f"{name} was not measured: {each.reason}" for name, each in runtimes.items() if each.reason]
    waits = {name: each.contention or 0 for name, each in runtimes.items()}
    if busy := ", ".join(f"{name} {share:.0%}" for name, share in waits.items() if share > MAX_CONTENTION):
        notes.append(f"unreliable: threads waited for a core ({busy}); stop other work, or give fewer --threads")
    return notes


def print_bench(result: BenchResult) -> None:
    out, roofline, runtimes = console(), result.roofline, result.runtimes
    threads = _threads(result.threads)
    out.print(printable(f"{result.model}, {result.precision}, {threads}"), style="bold", soft_wrap=True)
    if rows := [_row(name, each, runtimes[OURS].latency_ms) for name, each in runtimes.items() if not each.reason]:
        out.print(table(rows, _HEADER, right=range(1, len(_HEADER))))
    notes = _warnings(runtimes)
    notes += [f"{name} differs from eager in {each.mismatch}" for name, each in runtimes.items() if each.mismatch]
    if any(each.preparation_reused and not each.reason for each in runtimes.values()):
        notes.append("* kept from an earlier run")
    limits = f"{roofline.peak_gflops:.0f} GFLOPS at peak, {roofline.memory_gb_per_s:.1f} GB/s from memory"
    if roofline.precision_peak_gflops is not None:
        limits += f", {roofline.precision_peak_gflops:.0f} G operations a second in {result.precision}"
    notes.append(f"{result.processor}: {limits}")
    if roofline.floor_ms is not None:
        work = f"{(result.work.flops or 0) / 1e9:.3g} GFLOP and {byte_size(result.work.bytes)}"
        notes.append(f"the roofline for this model's {work} is {duration(roofline.floor_ms)}")
    for note in notes:
        out.print(printable(note), soft_wrap=True)


def _task_row(name: str, runtime: TaskRuntimeResult, ours: float | None) -> tuple[str, ...]:
    assert runtime.per_second
    return (
        name,
        f"{runtime.per_second:,.1f}",
        f"{ours / runtime.per_second:.2f}×" if ours else "",
        *([] if runtime.first_token_ms is None else [duration(runtime.first_token_ms)]),
        duration(runtime.cold_start_ms or 0),
        byte_size(runtime.peak_rss_bytes or 0),
        "" if runtime.difference is None else f"{runtime.difference:.2g}",
    )


def print_task_bench(result: TaskBenchResult) -> None:
    out, runtimes = console(), result.runtimes
    title = f"{result.model}, {result.task}, {result.precision}, {_threads(result.threads)}"
    out.print(printable(title), style="bold", soft_wrap=True)
    first = ["first token"] if result.task == "generate" else []
    header = ("", f"{result.unit}/s", "vs ours", *first, "cold start", "memory", "difference")
    if rows := [_task_row(name, each, runtimes[OURS].per_second) for name, each in runtimes.items() if not each.reason]:
        out.print(table(rows, header, right=range(1, len(header))))
    notes = [
        *_warnings(runtimes),
        f"the difference is {result.difference}, against {result.reference} in float32",
        f"{result.processor}: {result.amount:,.0f} {result.unit} in each turn",
    ]
    for note in notes:
        out.print(printable(note), soft_wrap=True)
