from typing import Annotated

import typer

from opcarve.cli.common import Dynamic, Entry, Json, Model, Shapes, Verbose, show, working


def command(
    model: Model,
    against: Annotated[
        list[str] | None,
        typer.Option(
            metavar="P,Q", help="eager, onnxruntime, openvino, aoti, executorch, or all. Default: eager,onnxruntime."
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
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Measure latency, cold start, memory, size and error beside other runtimes."""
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
