from typing import Annotated

import typer

from opcarve.cli.common import Dynamic, Entry, Json, Model, Shapes, Verbose, show, working
from opcarve.errors import InputError

_TASK = "For a task"


def _interpreters(options: list[str]) -> dict[str, str]:
    if wrong := [each for each in options if "=" not in each]:
        raise InputError(f"--python {wrong[0]} names no runtime; write it as RUNTIME=PATH")
    return dict(each.split("=", 1) for each in options)


def command(
    model: Model,
    against: Annotated[
        list[str] | None,
        typer.Option(
            metavar="P,Q",
            help="eager, onnxruntime, openvino, aoti, executorch, or all. Default: eager,onnxruntime. For a task: "
            "sentence-transformers-onnx, sentence-transformers-openvino, faster-whisper, or all.",
        ),
    ] = None,
    threads: Annotated[int, typer.Option(metavar="N", help="For every runtime; 0 is one on each core.")] = 0,
    rounds: Annotated[int, typer.Option(metavar="N", help="How many turns each runtime takes.")] = 6,
    shape: Shapes = None,
    dynamic: Dynamic = None,
    entry: Entry = None,
    cpu: Annotated[
        str, typer.Option("--cpu", metavar="CPU", help="For opcarve's build: native, x86-64-v2, -v3 or -v4.")
    ] = "native",
    precision: Annotated[
        str,
        typer.Option(
            "--precision", metavar="TYPE", help="Of opcarve's weights, as in `build`. onnxruntime follows for int8."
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
            help="Time embed, classify, generate, transcribe or auto, beside its reference. MODEL may then be a build.",
            rich_help_panel=_TASK,
        ),
    ] = None,
    samples: Annotated[
        str | None,
        typer.Option(
            metavar="PATH", help="A text file with an input a line, or pictures or audio.", rich_help_panel=_TASK
        ),
    ] = None,
    python: Annotated[
        list[str] | None,
        typer.Option(
            metavar="RUNTIME=PATH", help="Run it with another environment's Python. Repeatable.", rich_help_panel=_TASK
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
            measured = bench_task(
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
        show(measured, as_json, print_task_bench)
        raise typer.Exit(0 if measured.ok else 1)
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
    if not result.ok:
        raise typer.Exit(1)
