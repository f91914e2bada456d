"""A build's summary in the terminal."""

import textwrap
from collections import Counter

from opcarve.records.build import BuildRefusal, BuildResult
from opcarve.render.terminal import byte_size, console, printable, table


def print_build(result: BuildResult) -> None:
    verification = result.verification
    kinds = ", ".join(f"{count} {kind}" for kind, count in Counter(each.kind for each in result.kernels).most_common())
    names = ", ".join(op.removeprefix("aten::") for op in result.operators)
    elsewhere = f", compiled for {verification.cpu}" if verification.cpu != result.cpu else ""
    rows = [
        ("operators", textwrap.fill(f"{len(result.operators)}: {names}".removesuffix(": "), 100)),
        ("kernels", f"{len(result.kernels)}: {kinds}".removesuffix(": ")),
        ("code", byte_size(result.code_bytes)),
        ("weights", byte_size(result.weight_bytes)),
        ("arena", byte_size(result.arena_bytes)),
        ("verified", f"{verification.samples} sets of inputs{elsewhere}; largest error {verification.max_error:.2g}"),
    ]
    if verification.relative_error is not None:
        rows.append(
            (
                "int8",
                f"relative error {verification.relative_error:.3g} against float32; the bound is {verification.error_bound:g}",
            )
        )
    out = console()
    out.print(printable(f"built {result.folder}/lib{result.name}.so for {result.cpu}"), style="bold", soft_wrap=True)
    out.print(table((f"  {label}", value) for label, value in rows))


def print_refusal(refusal: BuildRefusal) -> None:
    rows = [(f"  {gap.op}", site, site.module, gap.reason) for gap in refusal.gaps for site in gap.sites]
    count = "1 call has" if len(rows) == 1 else f"{len(rows)} calls have"
    out = console()
    out.print(f"{count} no native kernel, so nothing was written", style="bold")
    out.print(table(rows))
