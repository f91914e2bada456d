"""This module is the command `opcarve package`."""

from typing import Annotated

import typer

from opcarve.cli.common import AcceptHoles, BuildFolder, Json, Verbose, show, working


def command(
    folder: BuildFolder,
    kind: Annotated[
        str,
        typer.Option("--format", metavar="wheel|npm", help="Make a wheel, or an npm package of a build for wasm32."),
    ],
    out: Annotated[
        str,
        typer.Option("--out", "-o", metavar="DIR", help="Put the wheel in this folder, or make it the npm package."),
    ],
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="Name the package. The default is the build's name.")
    ] = None,
    version: Annotated[
        str, typer.Option("--version", metavar="VERSION", help="Give the package this version.")
    ] = "0.1.0",
    allow_holes: AcceptHoles = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Make a verified build into a wheel or an npm package that needs neither opcarve nor torch."""
    from opcarve.api.package import package
    from opcarve.render.package import print_package

    with working(verbose):
        result = package(folder, format=kind, out=out, name=name, version=version, allow_holes=allow_holes)
    show(result, as_json, print_package)
