"""This module prints what `opcarve serve` is serving."""

from opcarve.common.records.serve import ServeResult
from opcarve.render.terminal import console, print_line, table


def print_serve(result: ServeResult) -> None:
    """Print each model with its routes, and last the address."""
    rows = [(model.id, model.task, " ".join(model.routes)) for model in result.models]
    console().print(table(rows, ("model", "task", "routes")))
    print_line(f"Listening on {result.url}")
    print_line(f"Give an OpenAI client the base URL {result.url}/v1{', and the API key' if result.needs_key else ''}")
