"""The OpenAPI document at `/openapi.json`. The bodies of requests are described by the classes that check them."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic.json_schema import models_json_schema

from opcarve import __version__
from opcarve.serving.service import Endpoint

_OPTIONAL_TEXT = {"type": ["string", "null"]}
_ERROR_FIELDS = {"message": {"type": "string"}, "type": {"type": "string"}}
_ERROR_FIELDS_THAT_MAY_BE_NULL = {"param": _OPTIONAL_TEXT, "code": _OPTIONAL_TEXT}
_ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": [*_ERROR_FIELDS, *_ERROR_FIELDS_THAT_MAY_BE_NULL],
            "properties": {**_ERROR_FIELDS, **_ERROR_FIELDS_THAT_MAY_BE_NULL},
        }
    },
}
_JSON = "application/json"


def _operation(summary: str, media_types: Sequence[str] = (_JSON,)) -> dict[str, Any]:
    refusal = {_JSON: {"schema": {"$ref": "#/components/schemas/Error"}}}
    return {
        "summary": summary,
        "responses": {
            "200": {"description": "The answer.", "content": {media_type: {} for media_type in media_types}},
            "4XX": {"description": "The request is refused.", "content": refusal},
        },
    }


def openapi_document(endpoints: Mapping[str, Endpoint], models: Sequence[str], needs_key: bool) -> dict[str, Any]:
    """Return the document of a server that has these endpoints and models."""
    bodies = dict.fromkeys(endpoint.body for endpoint in endpoints.values())
    references, definitions = models_json_schema(
        [(body, "validation") for body in bodies], ref_template="#/components/schemas/{model}"
    )
    model = {"name": "model", "in": "path", "required": True, "schema": {"type": "string", "enum": list(models)}}
    paths: dict[str, Any] = {
        "/health": {"get": _operation("Say that the server is answering.") | {"security": []}},
        "/metrics": {"get": _operation("Give the metrics, for Prometheus.", ["text/plain"])},
        "/v1/models": {"get": _operation("List the models.")},
        "/v1/models/{model}": {"get": _operation("Describe a model.") | {"parameters": [model]}},
    }
    for path, endpoint in endpoints.items():
        schema = references[endpoint.body, "validation"]
        body = {"required": True, "content": {"multipart/form-data" if endpoint.is_form else _JSON: {"schema": schema}}}
        paths[path] = {
            "post": _operation(endpoint.summary, [_JSON, *endpoint.other_media_types]) | {"requestBody": body}
        }
    return {
        "openapi": "3.1.0",
        "info": {"title": "opcarve", "version": __version__},
        "paths": paths,
        "security": [{"key": []}] if needs_key else [],
        "components": {
            "schemas": definitions.get("$defs", {}) | {"Error": _ERROR},
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }
