"""This module is the command `opcarve report`."""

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
    out: Annotated[
        str, typer.Option("--out", "-o", metavar="FILE.html", help="Write the page to this file.")
    ] = "report.html",
    targets: Annotated[
        list[str] | None,
        typer.Option(
            "--target",
            "-t",
            metavar="TARGET",
            help="Check against this target, as `check` does and with its default. Repeatable.",
        ),
    ] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Run no exporter, and consult only the targets' registries.")
    ] = False,
    bench: Annotated[bool, typer.Option("--bench", help="Measure eager and onnxruntime too.")] = False,
    against: Annotated[
        list[str] | None, typer.Option(metavar="P,Q", help="Measure these peers, as `bench` does.")
    ] = None,
    threads: Annotated[
        int, typer.Option(metavar="N", help="Time the build on this many threads; 0 is one on each core.")
    ] = 0,
    precision: Precision = "float32",
    max_weights: MaxWeights = None,
    samples: Calibration = None,
    shape: Shapes = None,
    dynamic: Dynamic = None,
    entry: Entry = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Write one page on a model: its gaps on each target, its build's bytes, and its kernels' times."""
    from opcarve.render.publish import report
    from opcarve.render.report import print_report

    with working(verbose):
        result = report(
            model,
            out=out,
            targets=targets,
            quick=quick,
            bench=bench,
            against=against,
            threads=threads,
            precision=precision,
            max_weights=max_weights,
            samples=samples,
            shapes=shape,
            dynamic=dynamic,
            entry=entry,
        )
    show(result, as_json, print_report)
    raise typer.Exit(0 if result.ok else 1)
