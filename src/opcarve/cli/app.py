"""This module assembles the `opcarve` program from the modules of this package that define a `command`."""

import pkgutil
from functools import partial
from importlib import import_module
from typing import Annotated

import typer

import opcarve
from opcarve import cli
from opcarve.cli.exiting import run_and_exit

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"opcarve {opcarve.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Compile a PyTorch model to a verified C library that holds nothing else, and inspect its operators."""


def _register_commands() -> None:
    for module_info in pkgutil.iter_modules(cli.__path__):
        module = import_module(f"{cli.__name__}.{module_info.name}")
        if hasattr(module, "command"):
            app.command(module_info.name)(module.command)


_register_commands()


def main() -> None:
    """Run the command that the process's arguments name, and exit with its code."""
    run_and_exit(partial(app, prog_name="opcarve"))
