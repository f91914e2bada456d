"""A run's outputs in the terminal."""

import math
from collections import Counter

from opcarve.common.records.plan import RunPlan
from opcarve.common.records.profile import Profile
from opcarve.common.records.run import OutputSummary, RunResult
from opcarve.common.records.verdicts import Site
from opcarve.render.metrics import brief
from opcarve.render.terminal import console, printable, table


def _values(output: OutputSummary) -> str:
    shown = [f"{value:.5g}" if isinstance(value, float) else str(value) for value in output.first]
    return " ".join([*shown, "..."] if math.prod(output.shape) > len(shown) else shown)


def _print_plan(plan: RunPlan) -> None:
    rows = []
    for call in plan.calls:
        notes = [f"revised from {call.revised_from}"] if call.revised_from else []
        notes += [f"{name}: {reason}" for name, reason in call.declined.items()]
        rows.append(
            (
                call.op,
                call.site,
                call.site.module,
                call.handler,
                "-" if call.piece is None else call.piece,
                "; ".join(notes),
            )
        )
    console().print(table(rows, ("call", "line", "module", "handler", "piece", "notes")), "")


def _print_profile(profile: Profile) -> None:
    def time(milliseconds: float) -> tuple[str, str]:
        return f"{milliseconds:.3f}", f"{milliseconds / profile.milliseconds:.0%}"

    pieces = [(*time(each.milliseconds), each.piece, each.handler) for each in profile.pieces]
    kernels = [
        (*time(each.milliseconds), each.piece, each.name, each.calls, brief(each.operators), brief(each.sites))
        for each in profile.kernels
    ]
    lines = [(*time(each.milliseconds), Site(each.file, each.line, "")) for each in profile.lines]
    for rows, header in (
        (pieces, ("piece", "handler")),
        (kernels, ("piece", "kernel", "calls", "operators", "lines")),
        (lines, ("line",)),
    ):
        console().print("", table(rows, ("ms", "share", *header), right=(0, 1)))


def print_run(result: RunResult, *, plan: bool = False) -> None:
    out = console()
    if plan and result.plan:
        _print_plan(result.plan)
    out.print(
        printable(f"ran {result.model} on {result.inputs} in {result.milliseconds:.3g} ms"),
        style="bold",
        soft_wrap=True,
    )
    out.print(table((f"  {each.name}", f"{each.dtype}{list(each.shape)}", _values(each)) for each in result.outputs))
    if result.plan:
        calls = Counter(call.handler for call in result.plan.calls)
        shares = ", ".join(f"{count} {name}" for name, count in calls.items()) or "none"
        out.print(printable(f"calls: {shares}; pieces: {len(result.plan.pieces)}"))
    if result.profile:
        _print_profile(result.profile)
