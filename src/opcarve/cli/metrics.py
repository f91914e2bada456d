"""This module is the command `opcarve metrics`."""

from typing import Annotated

import typer

from opcarve.cli.common import (
    Calibration,
    Dynamic,
    Entry,
    Json,
    MaxWeights,
    Model,
    Precision,
    Shapes,
    Verbose,
    show,
    working,
)


def command(
    model: Model,
    compiler: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Compile with native, which is the default, inductor or both."),
    ] = None,
    out: Annotated[str | None, typer.Option("--out", "-o", metavar="FILE", help="Save the result as JSON.")] = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="FILE", help="Exit with 1 if a cost has grown since this saved result.")
    ] = None,
    limits: Annotated[
        list[str] | None,
        typer.Option(
            "--max",
            metavar="NAME=VALUE",
            help="Exit with 1 if a counter passes this limit, such as code_bytes=200kB. Repeatable.",
        ),
    ] = None,
    cpu: Annotated[
        str, typer.Option("--cpu", metavar="CPU", help="Make native compile for this ISA level, as `build` does.")
    ] = "native",
    precision: Precision = "float32",
    max_weights: MaxWeights = None,
    samples: Calibration = None,
    shape: Shapes = None,
    dynamic: Dynamic = None,
    entry: Entry = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Count the kernels that a compiler generates for a model, and what they cost."""
    from opcarve.api.metrics import metrics
    from opcarve.render.metrics import print_metrics

    with working(verbose):
        result = metrics(
            model,
            compiler=compiler or "native",
            cpu=cpu,
            shapes=shape,
            dynamic=dynamic,
            entry=entry,
            baseline=baseline,
            max=limits,
            out=out,
            precision=precision,
            max_weights=max_weights,
            samples=samples,
        )
    show(result, as_json, print_metrics)
    raise typer.Exit(0 if result.ok else 1)
