"""What a task provides in order to be served: a `Service` for each loaded build, and an `Endpoint` for each route."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import to_json
from starlette.responses import Response

from opcarve.serving.cores import Cores
from opcarve.serving.metrics import ModelMetrics

Result = TypeVar("Result")

Events = AsyncGenerator[bytes, None]
"""Server-sent events. The status is sent with the first, so an error before that is a plain refusal."""
Answer = dict[str, Any] | list[Any] | bytes | Response | Events
"""JSON as values or already written, a response of another type, or a stream."""


class Strict(BaseModel):
    """A part of a request. No value is converted, and a field that is not declared is refused."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class Body(Strict):
    """The body of a request to a model."""

    model: str | None = Field(None, description="It may be left out if only one model has this route.")
    user: str | None = Field(None, description="This has no effect.")


def json_of(data: Any) -> bytes:
    """Return a value as JSON, which has no NaN."""
    return to_json(data, inf_nan_mode="null")


def event(data: Any, name: str | None = None) -> bytes:
    """Return a server-sent event with this JSON as its data."""
    line = b"data: %s\n\n" % json_of(data)
    return b"event: %s\n%s" % (name.encode(), line) if name else line


async def prepared(work: Callable[[], Result], is_slow: bool) -> Result:
    """Return the result of parsing, tokenizing or the like.

    What may be slow is done on another thread. For the rest, that would cost more than the work.
    """
    return await asyncio.to_thread(work) if is_slow else work()


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    """An endpoint answers the POST requests to one route."""

    summary: str
    body: type[Body]
    answer: Callable[[Any, Any, bool], Awaitable[Answer]]
    """It gets the service, the body, and whether that is so large that reading it may be slow."""
    is_form: bool = False
    """Whether the body is a multipart form with a file, and not JSON."""
    other_media_types: tuple[str, ...] = ()
    """What it may answer with, beside JSON."""


class Service:
    """A service is one loaded build, with whatever computes its requests."""

    endpoints: ClassVar[Mapping[str, Endpoint]]
    """The endpoint of each route that the task has in the registry."""

    def __init__(self, name: str, network: Any, cores: Cores, metrics: ModelMetrics) -> None:
        self.name = name
        self.network = network
        self.metrics = metrics

    def refusal(self, route: str) -> str | None:
        """Return why this build lacks one of its task's routes, with the remedy, or None if it has the route."""
        return None

    def details(self) -> dict[str, Any]:
        """Return what `/v1/models` says of the build, beside the fields that every model has."""
        return {}

    def close(self) -> None:
        """End the service's threads."""
