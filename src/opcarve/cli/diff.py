"""This module is the command `opcarve diff`."""

from typing import Annotated

import typer

from opcarve.cli.common import Json, Verbose, show, working


def command(
    before: Annotated[str, typer.Argument(metavar="A", help="Give a snapshot, an operator list or saved metrics.")],
    after: Annotated[str, typer.Argument(metavar="B", help="Give a later file of the same kind.")],
    exit_code: Annotated[bool, typer.Option("--exit-code", help="Exit with 1 if the two differ.")] = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Say what changed between two snapshots, two operator lists or two metrics results."""
    from opcarve.api.diff import diff
    from opcarve.render.diff import print_diff

    with working(verbose):
        result = diff(before, after)
    show(result, as_json, print_diff)
    if exit_code and not result.same:
        raise typer.Exit(1)
