"""`opcarve run`: run a model through ordered handlers, or run a build on arrays, a task's raw inputs or a corpus."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import typer

from opcarve.cli.common import MODEL_HELP, Dynamic, Entry, Json, Shapes, Verbose, show, working
from opcarve.common.task_registry import TASKS, Flag
from opcarve.errors import InputError

_TASK_FLAGS = {flag.keyword: flag for task in TASKS for flag in task.flags}
_CORPUS_PANEL = "For a whole corpus"


def _as_parameter(flag: Flag) -> inspect.Parameter:
    """Return the parameter from which Typer makes a task's flag. Its value is None unless the flag is given."""
    value_type: Any = list[str] if flag.is_input or flag.is_repeatable else flag.value_type
    option = typer.Option(
        flag.option, metavar=flag.metavar, help=flag.help, rich_help_panel="For a build with a task", show_default=False
    )
    annotation: Any = Annotated[value_type | None, option]
    return inspect.Parameter(flag.keyword, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _with_task_flags(function: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the flags of every registered task, in place of the function's `**task_options`."""
    signature = inspect.signature(function)
    *named, _task_options = signature.parameters.values()
    parameters = [*named, *map(_as_parameter, _TASK_FLAGS.values())]
    function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return function


def _run_task(
    folder: str, flags: dict[Flag, Any], threads: int, output: str | None, as_json: bool, check_weights: bool
) -> None:
    from opcarve.api.run_task import run_task
    from opcarve.render.task import listening, print_answers

    with listening(as_json) as listener:
        result = run_task(folder, flags, threads=threads, output=output, listener=listener, check_weights=check_weights)
    show(result, as_json, print_answers)


def _is_corpus_job(model: str, inputs: str | None, entry: str | None) -> bool:
    if inputs is None or entry is not None:
        return False
    from opcarve.api.run_corpus import is_corpus_job

    return is_corpus_job(model, inputs)


def _run_corpus(
    folder: str, inputs: str | None, output: str | None, as_json: bool, verbose: bool, **options: Any
) -> None:
    from opcarve.api.run_corpus import run_corpus
    from opcarve.render.corpus import print_corpus

    if inputs is None or output is None:
        raise InputError("a corpus needs both --input and --output; give a file for each, such as out.parquet")
    with working(verbose):
        result = run_corpus(folder, inputs, output, **options)
    show(result, as_json, print_corpus)
    if result.failed:
        raise typer.Exit(1)


def _is_conversation(model: str, flags: dict[Flag, Any]) -> bool:
    """Return whether a user at a terminal has given no input to a build whose task can ask for some."""
    if not sys.stdin.isatty() or any(flag.is_input for flag in flags):
        return False
    from opcarve.api.run import is_build
    from opcarve.api.run_task import can_converse

    return is_build(model) and can_converse(model)


def _converse(folder: str, flags: dict[Flag, Any], threads: int, check_weights: bool) -> None:
    from opcarve.api.run_task import conversation
    from opcarve.render.conversation import converse

    with conversation(folder, flags, threads=threads, check_weights=check_weights) as answer:
        converse(answer)


@_with_task_flags
def command(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL|DIR", help=f"{MODEL_HELP} Or a folder that `opcarve build` wrote.", show_default=False
        ),
    ],
    inputs: Annotated[
        str | None,
        typer.Option(
            "--input",
            metavar="IN",
            help="Arrays by input name in an .npz. Default: the examples, or synthetic ones. For a build with a task, "
            "also a corpus: Parquet, CSV, JSON Lines, lines of text, or a folder of media.",
        ),
    ] = None,
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            metavar="OUT",
            help="Where to save the outputs: an .npz, or for a corpus .parquet, .jsonl, .csv or .npy.",
        ),
    ] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="The column that the model reads. Give two for pairs.", rich_help_panel=_CORPUS_PANEL
        ),
    ] = None,
    prefix: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="Put this before the new columns' names.", rich_help_panel=_CORPUS_PANEL),
    ] = None,
    overwrite: Annotated[
        bool,
        typer.Option(
            "--overwrite", help="Replace the output, or another job's unfinished work.", rich_help_panel=_CORPUS_PANEL
        ),
    ] = False,
    ray: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS", help="Run on this Ray cluster, or on a `local` one.", rich_help_panel=_CORPUS_PANEL
        ),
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
    profile: Annotated[bool, typer.Option("--profile", help="Show the time by partition, kernel and line.")] = False,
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
    as_json: Json = False,
    verbose: Verbose = False,
    **task_options: Any,
) -> None:
    """Run a model through ordered handlers, or run a build. In a terminal, a language model holds a conversation."""
    task_flags = {_TASK_FLAGS[keyword]: value for keyword, value in task_options.items() if value is not None}
    model_options = handlers, no_static_kernels, no_verify, plan, profile, trace, imports, shape, dynamic, entry
    if column or prefix or overwrite or ray is not None or _is_corpus_job(model, inputs, entry):
        if any(model_options):
            raise InputError(
                "a corpus goes to a build's task, which takes no --entry or option of a model; leave it out"
            )
        options = {flag.keyword: value for flag, value in task_flags.items()}
        options |= {"column": column, "prefix": prefix or "", "overwrite": overwrite, "ray": ray, "threads": threads}
        _run_corpus(model, inputs, output, as_json, verbose, check_weights=not no_check_weights, **options)
        return
    array_options = inputs, *model_options
    if not any((*array_options, output, as_json)) and _is_conversation(model, task_flags):
        _converse(model, task_flags, threads, check_weights=not no_check_weights)
        return
    if task_flags:
        if any(array_options):
            raise InputError("a task's inputs go only with --threads, --output and --json; leave out the other options")
        _run_task(model, task_flags, threads, output, as_json, check_weights=not no_check_weights)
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
