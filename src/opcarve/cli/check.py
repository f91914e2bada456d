"""This module is the command `opcarve check`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from opcarve.cli import common
from opcarve.errors import InputError
from opcarve.operators.checking.settings import DEFAULT_TIMEOUT

_TARGETS_HELP = (
    "Check against this target: onnx[:18..23], onnx-legacy[:7..20], onnxruntime[:18..23], executorch, coreml, "
    "core-aten, native, inductor, cuda, mps, selection:FILE or snapshot:FILE. Repeatable. The default is onnx:20, "
    "onnxruntime, executorch and native."
)


class Format(StrEnum):
    terminal = "terminal"
    json = "json"
    github = "github"


def command(
    model: common.Model,
    targets: Annotated[list[str] | None, typer.Option("--target", "-t", metavar="TARGET", help=_TARGETS_HELP)] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Run no tool, and consult only registries and decompositions.")
    ] = False,
    fix: Annotated[
        Path | None, typer.Option(metavar="OUT.pt2", help="Write the program with the rewrites that work.")
    ] = None,
    form: Annotated[
        Format, typer.Option("--format", help="Choose the output; github prints workflow annotations.")
    ] = Format.terminal,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="Stop one attempt of one tool after this long.")
    ] = DEFAULT_TIMEOUT,
    rtol: Annotated[
        float | None, typer.Option(help="Allow this relative error against eager. The default depends on the dtype.")
    ] = None,
    atol: Annotated[
        float | None, typer.Option(help="Allow this absolute error. The default is scaled to each output.")
    ] = None,
    no_cache: Annotated[bool, typer.Option("--no-cache", help="Neither read nor write cached verdicts.")] = False,
    shapes: common.Shapes = None,
    dynamic: common.Dynamic = None,
    entry: common.Entry = None,
    as_json: common.Json = False,
    verbose: common.Verbose = False,
) -> None:
    """Name every call of a model that a target cannot convert, load, run or get right."""
    from opcarve.api.check import check
    from opcarve.render.check import print_check
    from opcarve.render.github import print_annotations

    if as_json and form is Format.github:
        raise InputError("--json and --format github are two formats; choose one")
    with common.working(verbose):
        result = check(
            model,
            targets=targets,
            shapes=shapes,
            dynamic=dynamic,
            entry=entry,
            quick=quick,
            fix=fix,
            timeout=timeout,
            rtol=rtol,
            atol=atol,
            cache=not no_cache,
            verbose=verbose,
        )
    print_text = print_annotations if form is Format.github else print_check
    common.show(result, as_json or form is Format.json, print_text)
    ok = result.fixed.ok if result.fixed else result.ok
    raise typer.Exit(0 if ok else 1)
