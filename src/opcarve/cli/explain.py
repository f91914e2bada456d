"""This module is the command `opcarve explain`."""

from functools import partial
from typing import Annotated

import typer

from opcarve.cli.common import Imports, Json, Libraries, Verbose, show, working


def command(
    op: Annotated[
        str, typer.Argument(metavar="OP", help="Name it like aten::add.Tensor, aten.add, torch.ops.aten.add or add.")
    ],
    targets: Annotated[
        list[str] | None, typer.Option("--target", "-t", help="Consult only this target. Repeatable.")
    ] = None,
    no_targets: Annotated[bool, typer.Option("--no-targets", help="Consult no target, which is faster.")] = False,
    everything: Annotated[bool, typer.Option("--all", help="Name every dispatch key, and every fallback.")] = False,
    imports: Imports = None,
    libraries: Libraries = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Show an operator's overloads, kernels, decomposition and support on each target."""
    from opcarve.render.explain import print_explanation

    if no_targets and not targets:
        targets = []  # None would stand for all of them.
    with working(verbose):
        from opcarve.api.explain import explain

        result = explain(op, targets=targets, imports=imports or (), libraries=libraries or ())
    show(result, as_json, partial(print_explanation, everything=everything))
