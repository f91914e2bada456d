"""One request to a model, from its body to its answer, or until its client leaves."""

import asyncio
import codecs
import logging
import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from starlette.datastructures import FormData, Headers
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from opcarve.errors import listed
from opcarve.serving import limits
from opcarve.serving.errors import ApiError, api_error_of, too_large
from opcarve.serving.metrics import Metrics
from opcarve.serving.service import Answer, Body, Endpoint, Events, Service, event, json_of

log = logging.getLogger(__name__)
# It would log each malformed form, of which the client is told already.
logging.getLogger("python_multipart").setLevel(logging.CRITICAL)

_LARGE_BODY_BYTES = 16 << 10
"""A larger body may take over a few milliseconds to tokenize, which would hold up every stream."""
_WATCH_AFTER_SECONDS = 0.02
"""Watching for a client to leave takes a task of its own, which a quick request does without."""
_MAX_FORM_FIELDS = 64
_CLIENT_LEFT = 499
_JSON_HEADER = (b"content-type", b"application/json")
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Otherwise nginx holds a stream back.
]


def _busy(cause: str) -> ApiError:
    return ApiError(f"{cause}; try again soon", status=429, code="server_busy", headers={"Retry-After": "1"})


def unknown_model(name: str, services: Mapping[str, Service]) -> ApiError:
    """Return the error for a model that is not served."""
    message = f"there is no model {name!r:.200}; choose from {listed(list(services), 20)}"
    return ApiError(message, status=404, param="model", code="model_not_found")


class Dispatcher:
    """A dispatcher finds each request's model, and keeps count of what is in flight."""

    def __init__(self, services: Mapping[str, Service], metrics: Metrics, max_requests: int) -> None:
        self.services = services
        self.metrics = metrics
        self.max_requests = max_requests
        self.requests = 0
        self.body_bytes = {False: 0, True: 0}
        """The bytes of the unanswered requests, by whether they are forms, which lie on disk."""
        metrics.in_flight.set_function(lambda: self.requests)

    def service_for(self, name: str | None, route: str) -> Service:
        """Return the model that a request names, or without a name the only one that has the route."""
        if name:
            if name not in self.services:
                raise unknown_model(name, self.services)
            service = self.services[name]
            refusal = (
                service.refusal(route) if route in service.endpoints else "/v1/models lists the routes that it has"
            )
            if refusal:
                raise ApiError(f"the model {name} does not answer {route}: {refusal}", param="model")
            return service
        able = [service for service in self.services.values() if route in service.endpoints]
        able = [service for service in able if not service.refusal(route)]
        if not able:
            message = f"none of the server's models answers {route}; start it with one that does"
            raise ApiError(message, status=404, param="model", code="model_not_found")
        if len(able) > 1:
            message = f"model is missing; choose from {listed([service.name for service in able], 20)}"
            raise ApiError(message, param="model", code="missing_required_parameter")
        return able[0]


class ModelRoute:
    """The ASGI application of one endpoint."""

    def __init__(self, dispatcher: Dispatcher, path: str, endpoint: Endpoint) -> None:
        self.dispatcher = dispatcher
        self.path = path
        self.endpoint = endpoint

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _Exchange(self, scope, receive, send).run()


class _Exchange:
    """One request and its answer."""

    def __init__(self, route: ModelRoute, scope: Scope, receive: Receive, send: Send) -> None:
        self._dispatcher, self._path, self._endpoint = route.dispatcher, route.path, route.endpoint
        self._scope, self._receive, self._send = scope, receive, send
        self._model = ""
        self._status = 200
        self._body_bytes = 0
        self._form: FormData | None = None
        self._watcher: asyncio.TimerHandle | asyncio.Task[None] | None = None

    async def run(self) -> None:
        dispatcher, began = self._dispatcher, time.monotonic()
        dispatcher.requests += 1
        try:
            await self._answer()
        except ClientDisconnect:
            self._status = _CLIENT_LEFT
        except asyncio.CancelledError:
            if self._status != _CLIENT_LEFT:
                raise
        except Exception as error:
            refusal = api_error_of(error)
            self._status = refusal.status
            self._stop_watching()
            await refusal.response()(self._scope, self._receive, self._send)
        finally:
            self._stop_watching()
            dispatcher.requests -= 1
            dispatcher.body_bytes[self._endpoint.is_form] -= self._body_bytes
            seconds = time.monotonic() - began
            dispatcher.metrics.count_request(self._path, self._model, self._status, seconds)
            log.debug("%s %s %d %.0f ms", self._path, self._model or "-", self._status, 1000 * seconds)
            if self._form:
                await self._form.close()

    async def _answer(self) -> None:
        if self._dispatcher.requests > self._dispatcher.max_requests:
            raise _busy(f"the server has {self._dispatcher.max_requests:,} requests in flight, which is its limit")
        body = await (self._read_form() if self._endpoint.is_form else self._read_json())
        service = self._dispatcher.service_for(body.model, self._path)
        self._model = service.name
        answering = asyncio.current_task()
        assert answering is not None
        self._watcher = answering.get_loop().call_later(_WATCH_AFTER_SECONDS, self._watch, answering)
        await self._respond(await self._endpoint.answer(service, body, self._body_bytes > _LARGE_BODY_BYTES))

    async def _chunks(self, limit: int) -> AsyncGenerator[bytes, None]:
        """Yield the body as it comes. One that declares too great a length is refused before any of it is read."""
        declared = next((int(value) for name, value in self._scope["headers"] if name == b"content-length"), 0)
        in_flight, is_form = self._dispatcher.body_bytes, self._endpoint.is_form
        has_more = True
        while True:
            if max(declared, self._body_bytes) > limit:
                raise too_large(f"the body is past the limit of {limit >> 20} MiB; send less at a time")
            if in_flight[is_form] > limits.BODIES_IN_FLIGHT * limit:
                raise _busy(f"the requests in flight are past the limit of {limits.BODIES_IN_FLIGHT * limit >> 20} MiB")
            if not has_more:
                return
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            chunk, has_more = message["body"], message["more_body"]
            self._body_bytes += len(chunk)
            in_flight[is_form] += len(chunk)
            yield chunk

    async def _read_json(self) -> Body:
        content = b"".join([chunk async for chunk in self._chunks(limits.MAX_BODY_BYTES)])
        return self._endpoint.body.model_validate_json(content.removeprefix(codecs.BOM_UTF8))

    async def _read_form(self) -> Body:
        headers = Headers(scope=self._scope)
        remedy = "send multipart/form-data, as `curl -F file=@FILE` does"
        if not headers.get("content-type", "").lower().startswith("multipart/form-data"):
            raise ApiError(f"the body is no form; {remedy}")
        try:
            async with aclosing(self._chunks(limits.MAX_UPLOAD_BYTES)) as chunks:
                self._form = await MultiPartParser(headers, chunks, max_files=1, max_fields=_MAX_FORM_FIELDS).parse()
        except MultiPartException as error:
            raise ApiError(f"the form cannot be read ({error.message.removesuffix('.')}); {remedy}") from None
        fields: dict[str, Any] = {name: value for name, value in self._form.items() if value != ""}
        fields |= {name: self._form.getlist(name) for name in fields if name.endswith("[]")}
        return self._endpoint.body.model_validate(fields, strict=False)

    def _watch(self, answering: "asyncio.Task[None]") -> None:
        """Cancel the task that is answering once its client has left."""

        async def cancel_on_disconnect() -> None:
            while (await self._receive())["type"] != "http.disconnect":
                pass
            self._status = _CLIENT_LEFT
            answering.cancel()

        self._watcher = asyncio.create_task(cancel_on_disconnect())

    def _stop_watching(self) -> None:
        if self._watcher:
            self._watcher.cancel()
            self._watcher = None

    async def _respond(self, answer: Answer) -> None:
        if isinstance(answer, dict | list | bytes):
            content = answer if isinstance(answer, bytes) else json_of(answer)
            headers = [_JSON_HEADER, (b"content-length", b"%d" % len(content))]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            await self._send({"type": "http.response.body", "body": content})
        elif isinstance(answer, Response):
            await answer(self._scope, self._receive, self._send)
        else:
            async with aclosing(answer):
                await self._stream(answer)

    async def _stream(self, events: Events) -> None:
        first = await anext(events)
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await self._send({"type": "http.response.body", "body": first, "more_body": True})
        last = b""
        try:
            async for content in events:
                await self._send({"type": "http.response.body", "body": content, "more_body": True})
        except Exception as error:
            failure = api_error_of(error)
            self._status, last = failure.status, event(failure.body())
        await self._send({"type": "http.response.body", "body": last})
