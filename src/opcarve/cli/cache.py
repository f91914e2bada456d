"""This module is the command `opcarve cache`."""

from typing import Annotated, Literal

import typer

from opcarve.cli.common import Json, show


def command(
    action: Annotated[Literal["show", "clear"], typer.Argument(help="Show the cache, or clear it.")] = "show",
    clear: Annotated[bool, typer.Option("--clear", help="Clear the cache, as the action `clear` does.")] = False,
    as_json: Json = False,
) -> None:
    """Show or clear the compiled partitions and the verdicts that are kept on disk."""
    from opcarve.api.cache import cache
    from opcarve.render.cache import print_cache

    show(cache(clear=clear or action == "clear"), as_json, print_cache)
