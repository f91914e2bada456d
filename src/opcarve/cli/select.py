"""This module is the command `opcarve select`."""

from typing import Annotated

import typer

from opcarve.cli.common import MODEL_HELP, Dynamic, Json, Shapes, Verbose, show, working

_MODELS_HELP = f"{MODEL_HELP} A TorchScript, .ptl, .pte or .onnx file serves too."


def command(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help=_MODELS_HELP, show_default=False)],
    runtime: Annotated[
        str, typer.Option("--for", metavar="RUNTIME", help="Write the list for pytorch, executorch or onnxruntime.")
    ],
    out: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="Write the list to this file.")
    ] = None,
    generate: Annotated[
        str | None, typer.Option(metavar="DIR", help="For pytorch, run torchgen on the list and put its sources here.")
    ] = None,
    batches: Annotated[
        list[int] | None,
        typer.Option("--batch", metavar="N", help="For pytorch, trace this batch size too. Repeatable."),
    ] = None,
    platform: Annotated[
        str | None,
        typer.Option(
            metavar="amd64|arm", help="For onnxruntime, name the device's CPU. The default is this machine's."
        ),
    ] = None,
    opset: Annotated[
        int | None, typer.Option(metavar="N", help="For onnxruntime, export at this opset instead of 20.")
    ] = None,
    prove: Annotated[
        str | None,
        typer.Option(
            metavar="CHECKOUT", help="For executorch, build a runner from the list in this checkout, and run it."
        ),
    ] = None,
    traced: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="For pytorch, keep only the dtypes in this file from model_tracer."),
    ] = None,
    shapes: Shapes = None,
    dynamic: Dynamic = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Write the operator list for a selective build of a runtime."""
    with working(verbose):
        from opcarve.api.select import select

        result = select(
            models,
            runtime=runtime,
            out=out,
            generate=generate,
            platform=platform,
            opset=opset,
            batches=batches or (),
            prove=prove,
            traced=traced,
            shapes=shapes,
            dynamic=dynamic,
        )
    from opcarve.render.select import print_selection

    show(result, as_json, print_selection)
