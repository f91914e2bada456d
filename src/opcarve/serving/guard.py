"""Who may ask: the checks of a request's `Host`, its `Origin` and its API key.

A page on any site can make a browser send requests to this machine. Its `Origin` gives that away, unless the site has
pointed its own name at this machine, and then its `Host` does.
"""

import hmac
import ipaddress
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.types import ASGIApp, Receive, Scope, Send

from opcarve.serving import limits
from opcarve.serving.errors import ApiError


@dataclass(frozen=True, kw_only=True)
class Access:
    """The rules of access to a server."""

    api_key: str | None
    hosts: frozenset[str] | None
    """The names beside loopback's that `Host` may give, in lower case. None allows any, where the key protects."""
    origins: frozenset[str]
    """The sites, beside the server itself, whose pages may send requests."""


def is_loopback(address: str) -> bool:
    """Return whether a text is a numeric address of this machine's loopback interface."""
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


@lru_cache(maxsize=32)
def _is_own_host(header: str, hosts: frozenset[str]) -> bool:
    try:
        name = urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return False
    return "@" not in header and (name == "localhost" or is_loopback(name) or name in hosts)


def _is_public(path: str) -> bool:
    """Return whether a path needs no key. The page asks for the key itself, and a prober has none."""
    return path in ("/", "/health") or path.startswith("/page/")


class Guard:
    """Middleware that refuses the requests which `access` does not allow."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope)
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        access, headers = self._access, dict(scope["headers"])
        if sum(len(name) + len(value) for name, value in scope["headers"]) > limits.MAX_HEADER_BYTES:
            return ApiError(f"the headers are past the limit of {limits.MAX_HEADER_BYTES >> 10} KiB", status=431)
        host = headers.get(b"host", b"").decode("latin-1").lower()
        if access.hosts is not None and not _is_own_host(host, access.hosts):
            message = f"the host {host!r:.200} is not this server's; use localhost, or start it with --allow-host"
            return ApiError(message, status=403, code="foreign_host")
        if b"origin" in headers:
            origin = headers[b"origin"].decode("latin-1").lower()
            if origin not in (f"http://{host}", f"https://{host}", *access.origins):
                message = f"pages of {origin!r:.200} may not use this server; start it with --allow-origin"
                return ApiError(message, status=403, code="foreign_origin")
        if access.api_key is None or _is_public(scope["path"]):
            return None
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() == b"bearer" and hmac.compare_digest(key.strip(), access.api_key.encode()):
            return None
        message = "the API key is missing or wrong; send the header `Authorization: Bearer KEY`"
        return ApiError(message, status=401, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
