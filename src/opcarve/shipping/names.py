"""The names and versions that each registry takes."""

import keyword
import re
import sys
import unicodedata

from packaging.version import InvalidVersion, Version

from opcarve.errors import InputError

LONGEST = 214
"""npm's limit. PyPI states none, and a wheel's file name must still fit."""

_PYPI = re.compile(r"[A-Za-z]([A-Za-z0-9._-]*[A-Za-z0-9])?")
_NPM = re.compile(r"(@[a-z0-9][a-z0-9._-]*/)?[a-z0-9][a-z0-9._-]*")
_SEMANTIC = re.compile(r"(0|[1-9]\d*)\.(0|[1-9]\d*)\.(0|[1-9]\d*)(-[0-9A-Za-z-]+(\.[0-9A-Za-z-]+)*)?", re.ASCII)
_NEEDED_BY_WHEELS = {"numpy", "tokenizers", "jinja2", "pil", "pillow", "av", "opcarve", "torch"}
_NODES_OWN = (
    "assert async_hooks buffer child_process cluster console constants crypto dgram diagnostics_channel dns domain "
    "events favicon.ico fs http http2 https inspector module net node_modules os path perf_hooks process punycode "
    "querystring readline repl stream string_decoder sys timers tls trace_events tty url util v8 vm wasi "
    "worker_threads zlib"
)


def module_name(name: str) -> str:
    """What Python imports, and how a wheel's file spells the project."""
    return re.sub(r"[._-]+", "_", name).lower()


def _suits_pypi(name: str) -> bool:
    module = module_name(name)
    is_taken = keyword.iskeyword(module) or module in sys.stdlib_module_names or module in _NEEDED_BY_WHEELS
    return bool(_PYPI.fullmatch(name)) and len(name) <= LONGEST // 2 and not is_taken


def _suits_npm(name: str) -> bool:
    return bool(_NPM.fullmatch(name)) and len(name) <= LONGEST and name not in _NODES_OWN.split()


def checked_name(name: str, kind: str) -> str:
    suits = _suits_pypi if kind == "wheel" else _suits_npm
    if suits(name):
        return name
    plain = "-".join(re.findall(r"[a-z0-9]+", unicodedata.normalize("NFKD", name).lower()))[:60].strip("-")
    better = next(each for each in (plain, f"{plain}-model", f"model-{plain}", "my-model") if suits(each))
    taker = "PyPI, or Python's import," if kind == "wheel" else "npm"
    raise InputError(f"{taker} would not take a package named {name[:80]!r}; use --name {better}")


def checked_version(version: str, kind: str) -> str:
    if kind == "npm":
        if _SEMANTIC.fullmatch(version):
            return version
    else:
        try:
            return str(Version(version))
        except InvalidVersion:
            pass
    raise InputError(f"{version[:40]!r} is not a version that {kind} packages may have; write it as 1.0.0")
