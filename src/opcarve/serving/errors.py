"""Errors as OpenAI's API gives them: a status, and a body with a message, a type, a parameter and a code."""

import logging
import re
import traceback
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails, to_json
from starlette.exceptions import HTTPException
from starlette.responses import Response

from opcarve.errors import InputError, OpcarveError
from opcarve.runtime.tasks.engine.binding import ContextLengthError

log = logging.getLogger(__name__)

_TYPE_OF_STATUS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}
_MAX_MESSAGE_CHARACTERS = 2000
_MAX_PROBLEMS_READ = 10_000


class ApiError(InputError):
    """A request is refused, with this status."""

    def __init__(
        self,
        message: str,
        *,
        status: int = 400,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        # A message may quote a client's text, which can be long, or hold half of a surrogate pair.
        super().__init__(message[:_MAX_MESSAGE_CHARACTERS].encode(errors="backslashreplace").decode())
        self.status, self.param, self.code, self.headers = status, param, code, headers

    def body(self) -> dict[str, Any]:
        kind = _TYPE_OF_STATUS.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return Response(to_json(self.body()), self.status, self.headers, "application/json")


def too_large(message: str, param: str | None = None) -> ApiError:
    """Return the error for a request that is past one of the limits."""
    return ApiError(message, status=413, param=param, code="request_too_large")


def unsupported(param: str, advice: str) -> ApiError:
    """Return the error for a parameter that would change the answer, and that the server cannot honour."""
    return ApiError(f"{param} cannot be honoured: {advice}", param=param, code="unsupported_parameter")


def _path_of(problem: ErrorDetails) -> str:
    """Return a place in the body, such as `messages.0.role`, without the names that pydantic gives a union's types."""
    parts = [str(part)[:100] for part in problem["loc"]]
    unknown = [parts.pop()] if problem["type"] == "extra_forbidden" else []
    fields = [part for part in parts if re.fullmatch(r"(?!str$|int$)[a-z0-9_]+(\[\])?", part)]
    return ".".join([*fields, *unknown])


def _invalid_body(error: ValidationError) -> ApiError:
    """Explain one of a body's problems. Of a union's, the deepest is that of the type which the client meant."""
    if error.error_count() > _MAX_PROBLEMS_READ:
        return ApiError(f"the body has {error.error_count():,} faults; /openapi.json describes what it takes")
    problems = error.errors(include_url=False, include_input=False, include_context=False)
    problem = max(problems, key=lambda problem: (problem["type"] == "too_long", len(problem["loc"])))
    param, cause = _path_of(problem), problem["msg"][0].lower() + problem["msg"][1:]
    if not problem["loc"]:
        return ApiError(f"the body is no JSON object ({cause}); send one, in UTF-8", code="invalid_json")
    if problem["type"] == "extra_forbidden":
        message = f"{param} is no parameter of this route, so it would have no effect; leave it out"
        return ApiError(message, param=param, code="unknown_parameter")
    if problem["type"] == "none_required":
        return unsupported(param, "this server lacks it; leave it out")
    if problem["type"] == "too_long":
        return too_large(f"{param}: {cause}; send fewer at a time", param)
    if problem["type"] == "missing":
        return ApiError(f"{param} is missing; give it", param=param, code="missing_required_parameter")
    return ApiError(f"{param}: {cause}", param=param, code="invalid_value")


def api_error_of(error: Exception) -> ApiError:
    """Return what a client is told of any exception. Only a fault of the server's own is a 500."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ValidationError):
        return _invalid_body(error)
    if isinstance(error, ContextLengthError):
        # LangChain looks for the code in the exception's text, which the SDK makes of the message alone.
        return ApiError(f"context_length_exceeded: {error}", code="context_length_exceeded")
    if isinstance(error, OpcarveError):
        return ApiError(str(error))
    if isinstance(error, HTTPException):
        return ApiError(error.detail, status=error.status_code, headers=error.headers)
    # The exception's own text may quote a prompt.
    log.error("a request failed with %s\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return ApiError(f"the server failed with {type(error).__name__}; its log says where", status=500)
