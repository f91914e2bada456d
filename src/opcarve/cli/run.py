from typing import Annotated

import typer

from opcarve.cli.common import Json, show, working


def command(
    model: Annotated[
        str, typer.Argument(metavar="DIR", help="A folder that `opcarve build` wrote.", show_default=False)
    ],
    inputs: Annotated[
        str | None, typer.Option("--input", metavar="IN.npz", help="Arrays by input name. Default: made-up ones.")
    ] = None,
    output: Annotated[
        str | None, typer.Option("--output", metavar="OUT.npz", help="Where to save the outputs.")
    ] = None,
    threads: Annotated[int, typer.Option(metavar="N", help="0 uses one thread on each core.")] = 0,
    as_json: Json = False,
) -> None:
    """Run a build."""
    from opcarve.api.run import run
    from opcarve.render.run import print_run

    with working():
        result = run(model, input=inputs, output=output, threads=threads)
    show(result, as_json, print_run)
