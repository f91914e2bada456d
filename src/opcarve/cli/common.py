"""The options and the output conventions that commands share."""

import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Annotated, TypeVar

import typer

Record = TypeVar("Record")

MODEL_HELP = "A .pt2 file, file.py:factory, package.module:factory, hf:ID, a Hugging Face folder, or demo."
Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP, show_default=False)]
Shapes = Annotated[
    list[str] | None, typer.Option("--shape", metavar="NAME=1x128", help="Set an example input's size. Repeatable.")
]
Dynamic = Annotated[
    list[str] | None,
    typer.Option(
        "--dynamic",
        metavar="NAME:AXIS=MIN..MAX",
        help="Keep an axis symbolic; an entry's is ENTRY.NAME:AXIS. Repeatable.",
    ),
]
Entry = Annotated[str | None, typer.Option("--entry", metavar="NAME", help="Take this entry of several.")]
Precision = Annotated[
    str, typer.Option("--precision", metavar="TYPE", help="Of the weights: float32, float16, bfloat16, int8 or int4.")
]
MaxWeights = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="Choose each weight's format for the least error within a size, such as 90MB."),
]
Calibration = Annotated[
    str | None, typer.Option("--samples", metavar="PATH", help="Real inputs to calibrate on, as for build.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show other libraries' logs and warnings.")]


@contextmanager
def working(verbose: bool = False) -> Iterator[None]:
    """Show progress on stderr, and send there whatever a model or a library prints, so stdout holds only results."""
    log = logging.getLogger("opcarve")
    handler = logging.StreamHandler(sys.stderr)
    log.addHandler(handler)
    log.setLevel(logging.DEBUG if verbose else logging.INFO)
    log.propagate = False
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr), warnings.catch_warnings():
            if not verbose:
                warnings.simplefilter("ignore")
            yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)
        log.removeHandler(handler)


def show(record: Record, as_json: bool, render: Callable[[Record], None]) -> None:
    if as_json:
        from opcarve.render.document import to_json

        typer.echo(to_json(record))
    else:
        render(record)
