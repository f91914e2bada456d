"""This module is the command `opcarve bench`, which times a model or a task."""

from typing import Annotated

import typer

from opcarve.cli.common import Dynamic, Entry, Json, Model, Shapes, Verbose, show, working
from opcarve.common.task_registry import task_names
from opcarve.errors import InputError

_TASK = "For a task"


def _interpreters(options: list[str]) -> dict[str, str]:
    """Return the paths that `--python` gives, by runtime."""
    for option in options:
        if "=" not in option:
            raise InputError(f"--python {option} names no runtime; write it as RUNTIME=PATH")
    return dict(option.split("=", 1) for option in options)


def command(
    model: Model,
    against: Annotated[
        list[str] | None,
        typer.Option(
            metavar="P,Q",
            help="Compare with these peers: eager, onnxruntime, openvino, aoti, executorch, or all. The default is "
            "eager,onnxruntime. For a task, name its own peers, or all.",
        ),
    ] = None,
    threads: Annotated[
        int, typer.Option(metavar="N", help="Give every runtime this many threads; 0 is one on each core.")
    ] = 0,
    rounds: Annotated[int, typer.Option(metavar="N", help="Time each runtime in this many rounds.")] = 6,
    shape: Shapes = None,
    dynamic: Dynamic = None,
    entry: Entry = None,
    cpu: Annotated[
        str,
        typer.Option(
            "--cpu", metavar="CPU", help="Build for this ISA level: native, x86-64-v2, x86-64-v3 or x86-64-v4."
        ),
    ] = "native",
    precision: Annotated[
        str,
        typer.Option(
            "--precision",
            metavar="TYPE",
            help="Store opcarve's weights in this format, as `build` does. With int8, onnxruntime is quantised too.",
        ),
    ] = "float32",
    keep: Annotated[
        str | None, typer.Option(metavar="DIR", help="Keep the peers' prepared models here, and reuse them.")
    ] = None,
    task: Annotated[
        str | None,
        typer.Option(
            "--task",
            metavar="TASK",
            help=f"Time a task beside its reference: {task_names()} or auto. MODEL may then be a build.",
            rich_help_panel=_TASK,
        ),
    ] = None,
    samples: Annotated[
        str | None,
        typer.Option(
            metavar="PATH",
            help="Take the inputs from a text file with one a line, or from pictures or audio.",
            rich_help_panel=_TASK,
        ),
    ] = None,
    python: Annotated[
        list[str] | None,
        typer.Option(
            metavar="RUNTIME=PATH",
            help="Run a runtime with another environment's Python. Repeatable.",
            rich_help_panel=_TASK,
        ),
    ] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Measure latency, cold start, memory, size and error beside other runtimes."""
    if task is not None:
        if shape or dynamic or entry:
            raise InputError(
                "a task chooses its own inputs and sizes; give --samples, not --shape, --dynamic or --entry"
            )
        from opcarve.api.bench_task import bench_task
        from opcarve.render.bench import print_task_bench

        with working(verbose):
            task_result = bench_task(
                model,
                task,
                samples=samples,
                against=against or (),
                threads=threads,
                rounds=rounds,
                cpu=cpu,
                precision=precision,
                keep=keep,
                python=_interpreters(python or []),
            )
        show(task_result, as_json, print_task_bench)
        raise typer.Exit(0 if task_result.ok else 1)
    if samples or python:
        raise InputError("--samples and --python go with --task; give one, or leave them out")

    from opcarve.api.bench import bench
    from opcarve.benchmarking.peer import DEFAULT_PEERS
    from opcarve.render.bench import print_bench

    with working(verbose):
        result = bench(
            model,
            against=against or DEFAULT_PEERS,
            threads=threads,
            rounds=rounds,
            shapes=shape,
            dynamic=dynamic,
            entry=entry,
            cpu=cpu,
            precision=precision,
            keep=keep,
        )
    show(result, as_json, print_bench)
    raise typer.Exit(0 if result.ok else 1)
