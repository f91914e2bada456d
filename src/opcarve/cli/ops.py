"""This module is the command `opcarve ops`."""

from enum import StrEnum
from functools import partial
from typing import Annotated

import typer

from opcarve.cli import common
from opcarve.errors import InputError


class Format(StrEnum):
    terminal = "terminal"
    json = "json"
    csv = "csv"
    markdown = "markdown"


def command(
    model: Annotated[str | None, typer.Argument(metavar="[MODEL]", help=common.MODEL_HELP, show_default=False)] = None,
    targets: Annotated[
        list[str] | None,
        typer.Option(
            "--target",
            "-t",
            metavar="TARGET",
            help="Add a column with the support that this target declares. Repeatable.",
        ),
    ] = None,
    core: Annotated[bool, typer.Option("--core", help="Decompose the model to core ATen first.")] = False,
    supported: Annotated[bool, typer.Option("--supported", help="Keep the operators that every target takes.")] = False,
    unsupported: Annotated[
        bool, typer.Option("--unsupported", help="Keep the operators that some target does not take.")
    ] = False,
    names: Annotated[
        list[str] | None,
        typer.Option(
            "--name",
            "--filter",
            metavar="TEXT",
            help="Keep the names that contain this text or match this * pattern. Repeatable.",
        ),
    ] = None,
    form: Annotated[Format, typer.Option("--format", help="Print the table in this format.")] = Format.terminal,
    out: Annotated[
        str | None, typer.Option("--out", "-o", metavar="FILE.html", help="Write a searchable page.")
    ] = None,
    shapes: common.Shapes = None,
    dynamic: common.Dynamic = None,
    entry: common.Entry = None,
    as_json: common.Json = False,
    verbose: common.Verbose = False,
) -> None:
    """List a model's operators, or with no model the support table of all forward operators."""
    from opcarve.api.ops import ops
    from opcarve.render.ops import print_ops

    if supported and unsupported:
        raise InputError("--supported and --unsupported exclude each other; choose one")
    if as_json and form in (Format.csv, Format.markdown):
        raise InputError(f"--json and --format {form} are two formats; choose one")
    if out is not None:
        from opcarve.render.pages.page import check_destination, write_page

        check_destination(out)
    with common.working(verbose):
        result = ops(
            model,
            targets=targets,
            core=core,
            supported=supported if supported or unsupported else None,
            names=names,
            shapes=shapes,
            dynamic=dynamic,
            entry=entry,
            verbose=verbose,
        )
        if out is not None:
            write_page(result, out)
    # A page replaces the terminal's table, but not a format that was asked for.
    if out is None or as_json or form is not Format.terminal:
        common.show(result, as_json or form is Format.json, partial(print_ops, form=form))
