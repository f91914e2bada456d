"""Times a run by partition, kernel and source line, and gives the same run as a trace."""

from collections import defaultdict
from typing import Any

import torch

from opcarve.common.records.profile import KernelTime, LineTime, PieceTime, Profile, Span
from opcarve.operators.execution.compiled import Compiled, Timeline

_RUNS = 5
_TRACE_FORMAT = 1


def _milliseconds(span: Span) -> float:
    return (span.end - span.start) / 1e6


def _total(timeline: Timeline) -> float:
    return sum(_milliseconds(partition) for partition, _ in timeline)


def _kernel_times(timeline: Timeline) -> tuple[KernelTime, ...]:
    """Return the time of each partition's kernels by name, the slowest first."""
    spans_by_kernel: dict[tuple[int, str], list[Span]] = defaultdict(list)
    for partition_index, (_, spans) in enumerate(timeline):
        for span in spans:
            spans_by_kernel[partition_index, span.name].append(span)
    kernels = [
        KernelTime(
            partition_index,
            name,
            operators=tuple(dict.fromkeys(op for span in spans for op in span.operators)),
            sites=tuple(dict.fromkeys(site for span in spans for site in span.sites)),
            calls=len(spans),
            milliseconds=sum(map(_milliseconds, spans)),
        )
        for (partition_index, name), spans in spans_by_kernel.items()
    ]
    return tuple(sorted(kernels, key=lambda kernel: -kernel.milliseconds))


def _line_times(timeline: Timeline) -> tuple[LineTime, ...]:
    """Return the time of each source line, the slowest first."""
    by_line: dict[tuple[str | None, int | None], float] = defaultdict(float)
    for _, spans in timeline:
        for span in spans:
            # Fused lines cannot be timed apart, so they share their kernel's time equally.
            fused_lines = {(site.file, site.line) for site in span.sites} or {(None, None)}
            for line in fused_lines:
                by_line[line] += _milliseconds(span) / len(fused_lines)
    lines = [LineTime(file, line, milliseconds) for (file, line), milliseconds in by_line.items()]
    return tuple(sorted(lines, key=lambda line: -line.milliseconds))


def measure(compiled: Compiled, leaves: list[Any]) -> Profile:
    """Return the profile of the median of a few runs, each from the first state and on copies of the inputs."""
    timelines: list[Timeline] = [[] for _ in range(_RUNS)]
    for timeline in timelines:
        compiled.reset()
        compiled.run([leaf.clone() if torch.is_tensor(leaf) else leaf for leaf in leaves], timeline)
    median = sorted(timelines, key=_total)[_RUNS // 2]
    partitions = tuple(PieceTime(index, span.name, _milliseconds(span)) for index, (span, _) in enumerate(median))
    return Profile(_total(median), partitions, _kernel_times(median), _line_times(median), tuple(median))


def trace(profile: Profile) -> dict[str, Any]:
    """Return the profile in Chrome's trace event format, which Perfetto opens. Its times are in microseconds."""
    origin = min((partition.start for partition, _ in profile.timeline), default=0)

    def event(name: str, category: str, span: Span) -> dict[str, Any]:
        times = {"ts": (span.start - origin) / 1e3, "dur": (span.end - span.start) / 1e3}
        details = {"operators": span.operators, "lines": list(dict.fromkeys(map(str, span.sites)))}
        return {"name": name, "cat": category, "ph": "X", "pid": 1, "tid": 1, **times, "args": details}

    events = []
    for index, (partition, kernels) in enumerate(profile.timeline):
        events.append(event(f"piece {index}: {partition.name}", "piece", partition))
        events += [event(kernel.name, "kernel", kernel) for kernel in kernels]
    return {"format": _TRACE_FORMAT, "displayTimeUnit": "ms", "traceEvents": events}
