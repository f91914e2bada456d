"""A run's outputs in the terminal."""

import math

from opcarve.records.run import OutputSummary, RunResult
from opcarve.render.terminal import console, printable, table


def _values(output: OutputSummary) -> str:
    shown = [f"{value:.5g}" if isinstance(value, float) else str(value) for value in output.first]
    return " ".join(shown + ["..."] * (math.prod(output.shape) > len(shown)))


def print_run(result: RunResult) -> None:
    out = console()
    out.print(
        printable(f"ran {result.model} on {result.inputs} in {result.milliseconds:.3g} ms"),
        style="bold",
        soft_wrap=True,
    )
    out.print(table((f"  {each.name}", f"{each.dtype}{list(each.shape)}", _values(each)) for each in result.outputs))
