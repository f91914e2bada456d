"""`opcarve build` compiles a model to a verified C library."""

from typing import Annotated

import typer

from opcarve.cli.common import Dynamic, Json, MaxWeights, Model, Shapes, Verbose, show, working
from opcarve.common.cpython import in_one_stack_chunk, without_full_collections
from opcarve.common.task_registry import task_names
from opcarve.errors import UnservedError, VerificationError


@in_one_stack_chunk  # These two also speed up importing torch, which comes before `build`.
@without_full_collections()
def command(
    model: Model,
    out: Annotated[
        str, typer.Option("--out", "-o", metavar="DIR", help="The folder to write, or an earlier build to replace.")
    ],
    like: Annotated[
        str | None,
        typer.Option(
            metavar="DIR", help="Make new weights for the library of this build, with its options and formats."
        ),
    ] = None,
    task: Annotated[
        str | None,
        typer.Option(
            "--task",
            metavar="TASK",
            help=f"{task_names()} or auto: a Hugging Face model's build then takes text, pictures or audio.",
        ),
    ] = None,
    max_length: Annotated[
        int | None, typer.Option(metavar="TOKENS", help="With --task, the most tokens that the build takes.")
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SETTING", help="With --task, go on without this setting of the model's files. May be repeated."
        ),
    ] = None,
    task_bound: Annotated[
        float | None,
        typer.Option(help="For a quantised task, the worst figure allowed by its measure, such as KL divergence."),
    ] = None,
    name: Annotated[
        str | None,
        typer.Option("--name", metavar="NAME", help="The prefix of the files and the C symbols. Default: model."),
    ] = None,
    cpu: Annotated[
        str | None,
        typer.Option(
            "--cpu",
            metavar="CPU",
            help="native (the default), x86-64-v2, x86-64-v3 or x86-64-v4. With several, separated by commas, the "
            "library picks the best when it opens.",
        ),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(
            "--target",
            metavar="TARGET",
            help="Another machine: aarch64-linux, x86_64-linux, wasm32, aarch64-macos, x86_64-windows, "
            "cortex-m4, cortex-m7 or cortex-m55.",
        ),
    ] = None,
    static: Annotated[bool, typer.Option("--static", help="Link a Linux runner that needs no C library.")] = False,
    shape: Shapes = None,
    dynamic: Dynamic = None,
    allow_holes: Annotated[
        bool, typer.Option("--allow-holes", help="Accept a range with sizes that eager takes and the build does not.")
    ] = False,
    rtol: Annotated[float | None, typer.Option(help="Relative tolerance. Default: 1e-4 for float32.")] = None,
    atol: Annotated[
        float | None, typer.Option(help="Absolute tolerance. Default: 1e-4 of the output's typical size.")
    ] = None,
    precision: Annotated[
        str | None,
        typer.Option(
            metavar="TYPE", help="Store the weights as float32 (the default), float16, bfloat16, int8 or int4."
        ),
    ] = None,
    max_weights: MaxWeights = None,
    max_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Refuse a build whose run needs more memory, such as 64KiB.")
    ] = None,
    error_bound: Annotated[
        float | None,
        typer.Option(help="For quantised weights, the relative error allowed. Default: 0.25, or 0.5 with 4 bits."),
    ] = None,
    winograd: Annotated[
        bool | None,
        typer.Option(help="Let 3×3 convolutions use Winograd's method, which is faster and rounds more. Default: on."),
    ] = None,
    samples: Annotated[
        str | None,
        typer.Option(
            metavar="PATH",
            help="Real inputs to calibrate and verify on: an .npz, a folder of them, or for a Hugging Face model a "
            "text file with a sample a line, or a folder of images or audio.",
        ),
    ] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Compile a model to a C library, and verify it against eager PyTorch."""
    from opcarve.api.build import build
    from opcarve.common.records.build import BuildRefusal
    from opcarve.render.build import print_build, print_refusal

    try:
        with working(verbose):
            result = build(
                model,
                out=out,
                like=like,
                name=name,
                cpu=cpu,
                target=target,
                static=static,
                shapes=shape,
                dynamic=dynamic,
                allow_holes=allow_holes,
                rtol=rtol,
                atol=atol,
                precision=precision,
                max_weights=max_weights,
                max_memory=max_memory,
                error_bound=error_bound,
                samples=samples,
                winograd=winograd,
                task=task,
                max_length=max_length,
                ignore=ignore or (),
                task_bound=task_bound,
            )
    except UnservedError as error:
        show(BuildRefusal(False, model, error.gaps, None), as_json, print_refusal)
        raise typer.Exit(1) from None
    except VerificationError as error:
        show(BuildRefusal(False, model, (), error.verification), as_json, lambda _: None)
        raise
    show(result, as_json, print_build)
