from typing import Annotated

import typer

from opcarve.cli.common import Json, show


def command(
    folder: Annotated[
        str, typer.Argument(metavar="DIR", help="A folder that `opcarve build` wrote.", show_default=False)
    ],
    allow_holes: Annotated[
        bool, typer.Option("--allow-holes", help="Accept an older build that refuses some sizes within its range.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Check a build's files and stored answers on this machine."""
    from opcarve.api.verify import verify
    from opcarve.render.verify import print_verify

    result = verify(folder, allow_holes=allow_holes)
    show(result, as_json, print_verify)
    if result.ok is False:
        raise typer.Exit(1)
