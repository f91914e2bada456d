"""Checks a package's name and version by the rules of its registry. A `kind` is `wheel` or `npm`."""

import keyword
import re
import sys
import unicodedata

from packaging.version import InvalidVersion, Version

from opcarve.errors import InputError

_MAX_NPM_NAME = 214
_MAX_WHEEL_NAME = _MAX_NPM_NAME // 2
"""PyPI states no limit, but the wheel's file name, with its version and its tag, must fit in 255 bytes."""
_MAX_SUGGESTED_NAME = 60

_PYPI_NAME = re.compile(r"[A-Za-z]([A-Za-z0-9._-]*[A-Za-z0-9])?")
_NPM_NAME = re.compile(r"(@[a-z0-9][a-z0-9._-]*/)?[a-z0-9][a-z0-9._-]*")
_SEMANTIC_VERSION = re.compile(r"(0|[1-9]\d*)\.(0|[1-9]\d*)\.(0|[1-9]\d*)(-[0-9A-Za-z-]+(\.[0-9A-Za-z-]+)*)?", re.ASCII)
_NAMES_NOT_TO_SHADOW = {
    "numpy",
    "tokenizers",
    "jinja2",
    "regex",
    "llguidance",
    "pil",
    "pillow",
    "av",
    "opcarve",
    "torch",
}
_RESERVED_BY_NODE = (
    "assert async_hooks buffer child_process cluster console constants crypto dgram diagnostics_channel dns domain "
    "events favicon.ico fs http http2 https inspector module net node_modules os path perf_hooks process punycode "
    "querystring readline repl stream string_decoder sys timers tls trace_events tty url util v8 vm wasi "
    "worker_threads zlib"
)


def module_name(name: str) -> str:
    """Return the name that Python imports a wheel by, which is also how the wheel's file name spells the project."""
    return re.sub(r"[._-]+", "_", name).lower()


def _suits_pypi(name: str) -> bool:
    module = module_name(name)
    is_taken = keyword.iskeyword(module) or module in sys.stdlib_module_names or module in _NAMES_NOT_TO_SHADOW
    return bool(_PYPI_NAME.fullmatch(name)) and len(name) <= _MAX_WHEEL_NAME and not is_taken


def _suits_npm(name: str) -> bool:
    return bool(_NPM_NAME.fullmatch(name)) and len(name) <= _MAX_NPM_NAME and name not in _RESERVED_BY_NODE.split()


def _similar_names(name: str) -> list[str]:
    """Return names to suggest in place of a refused one, the nearest first. Every registry takes the last."""
    words = re.findall(r"[a-z0-9]+", unicodedata.normalize("NFKD", name).lower())
    slug = "-".join(words)[:_MAX_SUGGESTED_NAME].strip("-")
    return [slug, f"{slug}-model", f"model-{slug}", "my-model"]


def checked_name(name: str, kind: str) -> str:
    """Return the name if the registry would take it, or else refuse it and suggest another."""
    suits = _suits_pypi if kind == "wheel" else _suits_npm
    if suits(name):
        return name
    suggestion = next(filter(suits, _similar_names(name)))
    registry = "PyPI, or Python's import," if kind == "wheel" else "npm"
    raise InputError(f"{registry} would not take a package named {name[:80]!r}; use --name {suggestion}")


def checked_version(version: str, kind: str) -> str:
    """Return the version in the registry's normal form, or refuse it."""
    refusal = InputError(f"{version[:40]!r} is not a version that {kind} packages may have; write it as 1.0.0")
    if kind == "npm":
        if not _SEMANTIC_VERSION.fullmatch(version):
            raise refusal
        return version
    try:
        return str(Version(version))
    except InvalidVersion:
        raise refusal from None
