"""The `opcarve` command. Each module of this package that defines `command` is a subcommand of its name."""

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
    """From a PyTorch model to its operators, their kernels, and a runtime that holds nothing else."""


for _module in pkgutil.iter_modules(cli.__path__):
    if _module.name != "app" and (_command := vars(import_module(f"opcarve.cli.{_module.name}")).get("command")):
        app.command(_module.name)(_command)


def main() -> None:
    run_and_exit(partial(app, prog_name="opcarve"))
