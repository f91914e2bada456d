"""This module is the command `opcarve census`."""

from functools import partial
from typing import Annotated

import typer

from opcarve.cli.common import Imports, Json, Libraries, Verbose, show, working
from opcarve.errors import InputError


def command(
    imports: Imports = None,
    libraries: Libraries = None,
    key: Annotated[str | None, typer.Option(metavar="CPU", help="Say how this dispatch key is served.")] = None,
    missing: Annotated[bool, typer.Option("--missing", help="List the operators that --key cannot run.")] = False,
    min_kernels: Annotated[
        int, typer.Option(min=0, help="Give one bar to all keys with at most this many kernels.")
    ] = 50,
    min_schemas: Annotated[
        int, typer.Option(min=0, help="Give one bar to all namespaces with at most this many schemas.")
    ] = 20,
    everything: Annotated[bool, typer.Option("--all", help="Show every key, namespace and change.")] = False,
    out: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="FILE", help="Save a snapshot, or a page if FILE ends in .html."),
    ] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Count the schemas and kernels that PyTorch's dispatcher holds."""
    from opcarve.api.census import census
    from opcarve.render.census import Folding, print_census
    from opcarve.render.pages.page import check_destination, is_page, write_page

    if missing and key is None:
        raise InputError("--missing needs a dispatch key; write it like --key CPU --missing")
    page = out if out is not None and is_page(out) else None
    if page:
        check_destination(page)
    with working(verbose):
        result = census(imports or (), libraries or (), key=key, out=None if page else out)
        if page:
            write_page(result, page)
    folding = Folding(kernels=0, schemas=0, changes=None) if everything else Folding(min_kernels, min_schemas)
    show(result, as_json, partial(print_census, folding=folding, missing=missing))
