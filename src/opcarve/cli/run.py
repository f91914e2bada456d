from functools import partial
from typing import Annotated

import typer

from opcarve.cli.common import MODEL_HELP, Dynamic, Entry, Json, Shapes, Verbose, show, working


def command(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL|DIR", help=f"{MODEL_HELP} Or a folder that `opcarve build` wrote.", show_default=False
        ),
    ],
    inputs: Annotated[
        str | None,
        typer.Option("--input", metavar="IN.npz", help="Arrays by input name. Default: the examples, or made-up ones."),
    ] = None,
    output: Annotated[
        str | None, typer.Option("--output", metavar="OUT.npz", help="Where to save the outputs.")
    ] = None,
    handlers: Annotated[
        str | None,
        typer.Option(metavar="A,B", help="Each call goes to the first that takes it. Default: delegate,native,aten."),
    ] = None,
    no_static_kernels: Annotated[
        bool, typer.Option("--no-static-kernels", help="Make native decline every call.")
    ] = False,
    plan: Annotated[bool, typer.Option("--plan", help="Show each call's handler, and why others declined.")] = False,
    profile: Annotated[bool, typer.Option("--profile", help="Show the time by piece, kernel and line.")] = False,
    trace: Annotated[str | None, typer.Option(metavar="FILE", help="Save the profile for Perfetto.")] = None,
    imports: Annotated[
        list[str] | None,
        typer.Option("--import", metavar="MODULE", help="First import a module or a .py file. Repeatable."),
    ] = None,
    shape: Shapes = None,
    dynamic: Dynamic = None,
    entry: Entry = None,
    threads: Annotated[int, typer.Option(metavar="N", help="0 uses one thread on each core.")] = 0,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Run a model through ordered handlers, or run a build."""
    from opcarve.api.run import run
    from opcarve.render.run import print_run

    with working(verbose):
        result = run(
            model,
            input=inputs,
            output=output,
            threads=threads,
            handlers=handlers,
            static_kernels=not no_static_kernels,
            shapes=shape,
            dynamic=dynamic,
            entry=entry,
            imports=imports or (),
            profile=profile,
            trace=trace,
        )
    show(result, as_json, partial(print_run, plan=plan))
    if plan and result.plan is None:
        typer.echo("a build has no plan to show: every call in it is native", err=True)
