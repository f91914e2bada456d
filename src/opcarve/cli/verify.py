"""This module is the command `opcarve verify`."""

import typer

from opcarve.cli.common import AcceptHoles, BuildFolder, Json, show


def command(folder: BuildFolder, allow_holes: AcceptHoles = False, as_json: Json = False) -> None:
    """Check a build's files and stored answers on this machine."""
    from opcarve.api.verify import verify
    from opcarve.render.verify import print_verify

    result = verify(folder, allow_holes=allow_holes)
    show(result, as_json, print_verify)
    if result.ok is False:
        raise typer.Exit(1)
