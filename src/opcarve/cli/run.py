from functools import partial
from typing import Annotated, Any

import typer

from opcarve.cli.common import MODEL_HELP, Dynamic, Entry, Json, Shapes, Verbose, show, working
from opcarve.errors import InputError

_TASK = "For a build with a task"


def _task_option(flag: str, metavar: str | None, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, rich_help_panel=_TASK, show_default=False)


def _run_task(
    folder: str, given: dict[str, Any], threads: int, output: str | None, as_json: bool, check_weights: bool
) -> None:
    from opcarve.api.run_task import run_task
    from opcarve.render.task import listening, print_answers

    with listening(as_json) as listener:
        result = run_task(folder, given, threads=threads, output=output, listener=listener, check_weights=check_weights)
    show(result, as_json, print_answers)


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
    no_verify: Annotated[
        bool, typer.Option("--no-verify", help="Do not compare a model's result with eager PyTorch's.")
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
    no_check_weights: Annotated[
        bool, typer.Option("--no-check-weights", help="Skip a build's checksum, if its weights were checked already.")
    ] = False,
    text: Annotated[
        list[str] | None, _task_option("--text", "TEXT", "What to embed, classify or reply to. Repeatable.")
    ] = None,
    pair: Annotated[
        list[str] | None, _task_option("--pair", "TEXT", "A second text, classified with --text. Repeatable.")
    ] = None,
    image: Annotated[list[str] | None, _task_option("--image", "FILE", "A picture to classify. Repeatable.")] = None,
    audio: Annotated[list[str] | None, _task_option("--audio", "FILE", "Speech to transcribe. Repeatable.")] = None,
    truncate: Annotated[bool | None, _task_option("--truncate", None, "Cut a text that is too long.")] = None,
    prompt_name: Annotated[str | None, _task_option("--prompt-name", "NAME", "Embed with this prompt.")] = None,
    language: Annotated[str | None, _task_option("--language", "CODE", "What is spoken. Default: detected.")] = None,
    max_new_tokens: Annotated[int | None, _task_option("--max-new-tokens", "N", "The longest reply.")] = None,
    temperature: Annotated[float | None, _task_option("--temperature", "T", "Sample a reply; 0 is greedy.")] = None,
    seed: Annotated[int | None, _task_option("--seed", "N", "Make a sampled reply repeatable.")] = None,
    no_chat: Annotated[bool | None, _task_option("--no-chat", None, "Continue --text, without the template.")] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Run a model through ordered handlers, or run a build."""
    for_task = {
        "text": text,
        "pair": pair,
        "image": image,
        "audio": audio,
        "truncate": truncate,
        "prompt_name": prompt_name,
        "language": language,
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "seed": seed,
        "no_chat": no_chat,
    }
    if given := {name: value for name, value in for_task.items() if value is not None}:
        if any((inputs, handlers, no_static_kernels, no_verify, plan, profile, trace, imports, shape, dynamic, entry)):
            raise InputError("a task's inputs go only with --threads, --output and --json; leave out the other options")
        _run_task(model, given, threads, output, as_json, check_weights=not no_check_weights)
        return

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
            check_weights=not no_check_weights,
            verify=not no_verify,
        )
    show(result, as_json, partial(print_run, plan=plan))
    if plan and result.plan is None:
        typer.echo("a build has no plan to show: every call in it is native", err=True)
