"""This module is the command `opcarve serve`."""

import signal
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from opcarve.cli.common import Json, show, working
from opcarve.serving.limits import DEFAULT_MAX_REQUESTS

if TYPE_CHECKING:
    from opcarve.serving.server import Server


_M_ARENA_MAX = -8
_MALLOC_ARENAS = 2


def _limit_malloc_arenas() -> None:
    """Keep the process from growing for hours. glibc gives threads an arena each, which stays at its largest size."""
    import ctypes

    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):  # Only glibc has it.
        libc.mallopt(_M_ARENA_MAX, _MALLOC_ARENAS)


def _stop_at_signals(server: "Server") -> None:
    """Let the first stop signal finish what is in flight. A second one interrupts, as in any command."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}

    def stop(_number: int, _frame: object) -> None:
        server.stop()
        for number, handler in handlers.items():
            signal.signal(number, handler)

    for number, handler in handlers.items():
        if handler != signal.SIG_IGN:
            signal.signal(number, stop)


def command(
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="[NAME=]MODEL...",
            help="Give folders that `opcarve build --task` wrote, or hf:ID, which is built at the first start.",
            show_default=False,
        ),
    ],
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Listen here. Any but loopback needs an API key.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", help="Listen on this port, or with 0 on any free one.")] = 8000,
    api_key_file: Annotated[
        str | None, typer.Option(metavar="FILE", help="Require the key in this file. Default: $OPCARVE_API_KEY.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Accept this name as a request's Host. Repeatable.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="Let this site's pages send requests. Repeatable.")
    ] = None,
    threads: Annotated[int, typer.Option(metavar="N", help="The threads that the models share; 0 is one a core.")] = 0,
    max_sequences: Annotated[int, typer.Option(metavar="N", help="The most replies of a model at once.")] = 16,
    cache_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The KV cache of each model, such as 4GB. Default: 1GiB.")
    ] = None,
    max_requests: Annotated[
        int, typer.Option(metavar="N", help="Answer 429 while this many requests are in flight.")
    ] = DEFAULT_MAX_REQUESTS,
    precision: Annotated[
        str | None, typer.Option(metavar="TYPE", help="Build hf: models with this --precision. Default: float32.")
    ] = None,
    max_length: Annotated[
        int | None, typer.Option(metavar="TOKENS", help="Build hf: models with this --max-length.")
    ] = None,
    as_json: Json = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Log each request's route, status and time.")
    ] = False,
) -> None:
    """Serve builds over HTTP, with OpenAI's routes and a page to try them."""
    _limit_malloc_arenas()
    from opcarve.api.serve import serve
    from opcarve.render.serve import print_serve

    with working(verbose):
        server = serve(
            models,
            host=host,
            port=port,
            api_key_file=api_key_file,
            allow_hosts=allow_host or (),
            allow_origins=allow_origin or (),
            threads=threads,
            max_sequences=max_sequences,
            cache_bytes=cache_size,
            max_requests=max_requests,
            precision=precision,
            max_length=max_length,
        )
    _stop_at_signals(server)
    show(server.result, as_json, print_serve)
    sys.stdout.flush()
    with working(verbose), server:
        try:
            server.wait()
        except KeyboardInterrupt:
            server.abort()
            raise
