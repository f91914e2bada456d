"""This module holds the options that several commands take, and the conventions of their output."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Annotated, TypeVar

import typer

Record = TypeVar("Record")

_STDOUT, _STDERR = 1, 2

MODEL_HELP = "Give a .pt2 file, file.py:factory, package.module:factory, hf:ID, a Hugging Face folder, or demo."
Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP, show_default=False)]
Shapes = Annotated[
    list[str] | None, typer.Option("--shape", metavar="NAME=1x128", help="Set an example input's shape. Repeatable.")
]
Dynamic = Annotated[
    list[str] | None,
    typer.Option(
        "--dynamic",
        metavar="NAME:AXIS=MIN..MAX",
        help="Let an axis take any size in a range. For an entry's input, write ENTRY.NAME:AXIS. Repeatable.",
    ),
]
Entry = Annotated[
    str | None, typer.Option("--entry", metavar="NAME", help="Take only this entry of a model that has several.")
]
Precision = Annotated[
    str,
    typer.Option("--precision", metavar="TYPE", help="Store the weights as float32, float16, bfloat16, int8 or int4."),
]
MaxWeights = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="Choose each weight's format for the least error within a size, such as 90MB."),
]
Calibration = Annotated[
    str | None, typer.Option("--samples", metavar="PATH", help="Calibrate on these real inputs, as `build` does.")
]
Imports = Annotated[
    list[str] | None, typer.Option("--import", metavar="MODULE", help="Import a module or a .py file. Repeatable.")
]
Libraries = Annotated[
    list[str] | None, typer.Option("--load-library", metavar="FILE.so", help="Load a shared library. Repeatable.")
]
BuildFolder = Annotated[
    str, typer.Argument(metavar="DIR", help="Give a folder that `opcarve build` wrote.", show_default=False)
]
AcceptHoles = Annotated[
    bool, typer.Option("--allow-holes", help="Accept an older build that refuses some sizes within its range.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show other libraries' logs and warnings.")]


@contextmanager
def _stdout_on_stderr() -> Iterator[None]:
    """Redirect the file descriptor as well as `sys.stdout`, since native code and child processes print too."""
    sys.stdout.flush()
    saved_stdout = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved_stdout, _STDOUT)
        os.close(saved_stdout)


@contextmanager
def working(verbose: bool = False) -> Iterator[None]:
    """Show progress on stderr, and send there whatever a model or a library prints, so stdout holds only results."""
    from opcarve.render.progress import progress_on_stderr

    with progress_on_stderr(verbose), _stdout_on_stderr(), warnings.catch_warnings():
        if not verbose:
            warnings.simplefilter("ignore")
        yield


def show(record: Record, as_json: bool, render: Callable[[Record], None]) -> None:
    """Print a command's result, as a JSON document or through `render`."""
    if as_json:
        from opcarve.render.document import to_json

        typer.echo(to_json(record))
    else:
        render(record)
