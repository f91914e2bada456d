from typing import Annotated, Literal

import typer

from opcarve.cli.common import Json, show


def command(
    action: Annotated[Literal["show", "clear"], typer.Argument(help="What to do with the cache.")] = "show",
    clear: Annotated[bool, typer.Option("--clear", help="The same as `clear`.")] = False,
    as_json: Json = False,
) -> None:
    """Show or clear the compiled pieces and the verdicts that are kept on disk."""
    from opcarve.api.cache import cache
    from opcarve.render.cache import print_cache

    show(cache(clear=clear or action == "clear"), as_json, print_cache)
