"""This module prints the result of `opcarve run`: the outputs, and on request the plan and the profile."""

import math
from collections import Counter
from collections.abc import Sequence

from opcarve.common.records.plan import PlannedCall, RunPlan
from opcarve.common.records.profile import Profile
from opcarve.common.records.run import OutputSummary, RunResult
from opcarve.common.records.verdicts import Site
from opcarve.render.formatting import abridged
from opcarve.render.terminal import console, print_line, print_title, table


def _output_row(output: OutputSummary) -> tuple[str, str, str]:
    elements = [f"{value:.5g}" if isinstance(value, float) else str(value) for value in output.first]
    if math.prod(output.shape) > len(elements):
        elements.append("...")
    return f"  {output.name}", f"{output.dtype}{list(output.shape)}", " ".join(elements)


def _call_row(call: PlannedCall) -> tuple[object, ...]:
    notes = [f"revised from {call.revised_from}"] if call.revised_from else []
    notes += [f"{handler}: {reason}" for handler, reason in call.declined.items()]
    partition = "-" if call.piece is None else call.piece
    return call.op, call.site, call.site.module, call.handler, partition, "; ".join(notes)


def _print_plan(plan: RunPlan) -> None:
    header = "call", "line", "module", "handler", "partition", "notes"
    console().print(table(map(_call_row, plan.calls), header), "")


def _print_handler_counts(plan: RunPlan) -> None:
    calls_by_handler = Counter(call.handler for call in plan.calls)
    counts = ", ".join(f"{count} {handler}" for handler, count in calls_by_handler.items()) or "none"
    print_line(f"calls: {counts}; partitions: {len(plan.pieces)}")


def _print_profile(profile: Profile) -> None:
    """Print the time of the run three times over: by partition, by kernel and by source line."""

    def time_cells(milliseconds: float) -> tuple[str, str]:
        return f"{milliseconds:.3f}", f"{milliseconds / profile.milliseconds:.0%}"

    def print_times(rows: Sequence[Sequence[object]], *header: str) -> None:
        console().print("", table(rows, ("ms", "share", *header), right=(0, 1)))

    partitions = [
        (*time_cells(partition.milliseconds), partition.piece, partition.handler) for partition in profile.pieces
    ]
    print_times(partitions, "partition", "handler")
    kernels = []
    for kernel in profile.kernels:
        origin = abridged(kernel.operators), abridged(kernel.sites)
        kernels.append((*time_cells(kernel.milliseconds), kernel.piece, kernel.name, kernel.calls, *origin))
    print_times(kernels, "partition", "kernel", "calls", "operators", "lines")
    print_times([(*time_cells(line.milliseconds), Site(line.file, line.line, "")) for line in profile.lines], "line")


def print_run(result: RunResult, *, plan: bool = False) -> None:
    """Print the first elements of each output. With `plan`, first print which handler took each call."""
    if plan and result.plan:
        _print_plan(result.plan)
    print_title(f"ran {result.model} on {result.inputs} in {result.milliseconds:.3g} ms")
    console().print(table(map(_output_row, result.outputs)))
    if result.plan:
        _print_handler_counts(result.plan)
    if result.profile:
        _print_profile(result.profile)
