"""Time by piece, kernel and line, and the same run as a trace."""

from collections import defaultdict
from typing import Any

import torch

from opcarve.common.records.profile import KernelTime, LineTime, PieceTime, Profile, Span
from opcarve.operators.execution.compiled import Compiled, Timeline

RUNS = 5
TRACE_FORMAT = 1


def _milliseconds(span: Span) -> float:
    return (span.end - span.start) / 1e6


def _total(timeline: Timeline) -> float:
    return sum(_milliseconds(piece) for piece, _ in timeline)


def measure(compiled: Compiled, leaves: list[Any]) -> Profile:
    """The median of a few runs, each from the first state and on copies of the inputs."""
    timelines: list[Timeline] = [[] for _ in range(RUNS)]
    for timeline in timelines:
        compiled.reset()
        compiled.run([each.clone() if torch.is_tensor(each) else each for each in leaves], timeline)
    timeline = sorted(timelines, key=_total)[RUNS // 2]
    turns: dict[tuple[int, str], list[Span]] = defaultdict(list)
    lines: dict[tuple[str | None, int | None], float] = defaultdict(float)
    for number, (_, spans) in enumerate(timeline):
        for span in spans:
            turns[number, span.name].append(span)
            # Fused lines cannot be timed apart, so they share their kernel's time equally.
            sharing = {(site.file, site.line) for site in span.sites} or {(None, None)}
            for line in sharing:
                lines[line] += _milliseconds(span) / len(sharing)
    kernels = [
        KernelTime(
            number,
            name,
            tuple(dict.fromkeys(op for span in spans for op in span.operators)),
            tuple(dict.fromkeys(site for span in spans for site in span.sites)),
            len(spans),
            sum(map(_milliseconds, spans)),
        )
        for (number, name), spans in turns.items()
    ]
    return Profile(
        _total(timeline),
        tuple(PieceTime(number, span.name, _milliseconds(span)) for number, (span, _) in enumerate(timeline)),
        tuple(sorted(kernels, key=lambda each: -each.milliseconds)),
        tuple(LineTime(*line, time) for line, time in sorted(lines.items(), key=lambda item: -item[1])),
        tuple(timeline),
    )


def trace(profile: Profile) -> dict[str, Any]:
    """Chrome's trace event format, which Perfetto opens."""
    zero = profile.timeline[0][0].start if profile.timeline else 0

    def event(name: str, category: str, span: Span) -> dict[str, Any]:
        times = {"ts": (span.start - zero) / 1e3, "dur": (span.end - span.start) / 1e3}
        details = {"operators": span.operators, "lines": list(dict.fromkeys(map(str, span.sites)))}
        return {"name": name, "cat": category, "ph": "X", "pid": 1, "tid": 1, **times, "args": details}

    events = []
    for number, (piece, kernels) in enumerate(profile.timeline):
        events.append(event(f"piece {number}: {piece.name}", "piece", piece))
        events += [event(kernel.name, "kernel", kernel) for kernel in kernels]
    return {"format": TRACE_FORMAT, "displayTimeUnit": "ms", "traceEvents": events}
