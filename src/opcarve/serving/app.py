"""The table of routes: those that the tasks declare in the registry, and the server's own."""

import time
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Route

from opcarve.common.task_registry import TASKS
from opcarve.serving.dispatch import Dispatcher, ModelRoute, unknown_model
from opcarve.serving.errors import ApiError
from opcarve.serving.guard import Access, Guard
from opcarve.serving.metrics import Metrics
from opcarve.serving.openapi import openapi_document
from opcarve.serving.service import Service
from opcarve.serving.tasks import service_class

_PAGE = Path(__file__).with_name("page")
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:; media-src 'self' blob:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def describe(service: Service, created: int) -> dict[str, Any]:
    """Return a model as `/v1/models` lists it: OpenAI's fields, and then what a client needs in order to use it."""
    return {
        "id": service.name,
        "object": "model",
        "created": created,
        "owned_by": "opcarve",
        "task": service.network.task,
        "routes": [route for route in service.endpoints if not service.refusal(route)],
        **service.details(),
    }


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"there is no route {request.method} {request.scope['path']:.200}; /openapi.json lists the routes"
    return ApiError(message, status=error.status_code, code="unknown_url", headers=error.headers).response()


async def _page_file(path: Path, _request: Request) -> Response:
    return FileResponse(path, headers=_PAGE_HEADERS)


def _page_routes() -> list[Route]:
    """Return a route for each of the page's files, so that no part of a request is ever taken for a path."""
    files = {"/" if path.name == "index.html" else f"/page/{path.name}": path for path in _PAGE.glob("*.*")}
    return [Route(route, partial(_page_file, path)) for route, path in files.items()]


def create_app(services: Mapping[str, Service], metrics: Metrics, access: Access, max_requests: int) -> Starlette:
    """Return the application that serves these models."""
    endpoints = {route: service_class(task).endpoints[route] for task in TASKS for route in task.routes}
    started = int(time.time())
    models = {name: describe(service, started) for name, service in services.items()}
    served = {route: endpoints[route] for model in models.values() for route in model["routes"]}
    document = cache(partial(openapi_document, served, list(models), needs_key=access.api_key is not None))

    async def list_models(_request: Request) -> Response:
        return JSONResponse({"object": "list", "data": list(models.values())})

    async def one_model(request: Request) -> Response:
        name = request.path_params["name"]
        return JSONResponse(models[name]) if name in models else unknown_model(name, services).response()

    async def health(_request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def report(_request: Request) -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def openapi(_request: Request) -> Response:
        return JSONResponse(document())

    dispatcher = Dispatcher(services, metrics, max_requests)
    routes = [Route(path, ModelRoute(dispatcher, path, endpoints[path]), methods=["POST"]) for path in endpoints]
    routes += [
        Route("/v1/models", list_models),
        Route("/v1/models/{name:path}", one_model),
        Route("/health", health),
        Route("/metrics", report),
        Route("/openapi.json", openapi),
        *_page_routes(),
    ]
    middleware = [Middleware(Guard, access=access)]
    if access.origins:  # It comes first, since a browser sends no key when it asks whether it may send one.
        allowed: dict[str, Any] = {"allow_methods": ["GET", "POST"], "allow_headers": ["*"]}
        middleware.insert(0, Middleware(CORSMiddleware, allow_origins=list(access.origins), **allowed))
    return Starlette(routes=routes, middleware=middleware, exception_handlers={HTTPException: _no_such_route})
