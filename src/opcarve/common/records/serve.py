"""The result of `serve`, which it gives once it is listening."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ServedModel:
    """One model of a server."""

    id: str
    """What a request gives as its `model`."""
    task: str
    routes: tuple[str, ...]
    """The paths at which it answers."""


@dataclass(frozen=True)
class ServeResult:
    """A server that is listening."""

    url: str
    """The address of its page. An OpenAI client's base URL is this and `/v1`."""
    needs_key: bool
    """Whether a request must give the API key."""
    models: tuple[ServedModel, ...]
