from typing import Annotated

import typer

from opcarve.cli.common import Json, Verbose, show, working


def command(
    folder: Annotated[
        str, typer.Argument(metavar="DIR", help="A folder that `opcarve build` wrote.", show_default=False)
    ],
    kind: Annotated[str, typer.Option("--format", metavar="wheel|npm", help="npm takes a build for wasm32.")],
    out: Annotated[
        str, typer.Option("--out", "-o", metavar="DIR", help="The folder for the wheel, or the npm package's own.")
    ],
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="The package's name. Default: the build's.")
    ] = None,
    version: Annotated[str, typer.Option("--version", metavar="VERSION", help="The package's version.")] = "0.1.0",
    allow_holes: Annotated[
        bool, typer.Option("--allow-holes", help="Accept an older build that refuses some sizes within its range.")
    ] = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Make a verified build into a wheel or an npm package that needs neither opcarve nor torch."""
    from opcarve.api.package import package
    from opcarve.render.package import print_package

    with working(verbose):
        result = package(folder, format=kind, out=out, name=name, version=version, allow_holes=allow_holes)
    show(result, as_json, print_package)
