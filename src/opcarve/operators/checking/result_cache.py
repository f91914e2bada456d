"""Whole results cached under the model's files, so that a repeat imports neither torch nor any tool."""

import hashlib
import os
import platform
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from opcarve.capture.sources.hub import commit_of
from opcarve.common.cache import Cache, digest, source_digest, versions
from opcarve.common.files import user_path
from opcarve.common.records.check import TargetResult
from opcarve.common.records.verdicts import Gap, Site
from opcarve.operators.checking.settings import Settings
from opcarve.operators.plan import Handler, TakesArgument
from opcarve.operators.probe import Cacheable, RunsOnDevice


def target_key(handler: Handler, settings: Settings) -> str | None:
    """A key for all that the handler's verdicts depend on besides the model, or None if that is not known."""
    ours = type(handler).__module__.startswith("opcarve.") and not isinstance(handler, TakesArgument)
    if isinstance(handler, RunsOnDevice):  # A GPU may come or go.
        return None
    if not settings.cache or not (ours or isinstance(handler, Cacheable)):
        return None
    identity = list(handler.identity()) if isinstance(handler, Cacheable) else []
    machine = platform.machine(), platform.node()  # Runtimes choose kernels by CPU, and a home folder may be shared.
    chosen = settings.quick, settings.rtol, settings.atol
    return digest(handler.name, identity, source_digest(), versions("torch", "numpy"), machine, chosen)


def _file_key(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _folder_key(folder: Path) -> str:
    files = {path.name: _file_key(path) for path in folder.iterdir() if path.is_file()}
    return digest(files, versions("transformers"))


def source_key(model: object) -> str | None:
    """A key for a model that files alone determine. A factory can do anything, so it has none."""
    if not isinstance(model, str | os.PathLike):
        return None
    text = os.fspath(model)
    path = user_path(text.removeprefix("hf:"))
    with suppress(Exception):  # Capturing the model reports whatever is wrong with it.
        if text == "demo":
            return text
        if (path / "config.json").is_file():
            return _folder_key(path)
        if text.startswith("hf:"):
            return digest(text, commit_of(text.removeprefix("hf:")), versions("transformers"))
        if path.is_file():
            return _file_key(path)
    return None


def _gaps(stored: list[dict[str, Any]]) -> tuple[Gap, ...]:
    return tuple(Gap(**{**gap, "sites": tuple(Site(**site) for site in gap["sites"])}) for gap in stored)


class ResultCache:
    def __init__(self, source: str | None, handlers: Mapping[str, Handler], settings: Settings) -> None:
        self._cache = Cache("checks")
        keys = {name: target_key(handler, settings) for name, handler in handlers.items()} if source else {}
        self._keys = {name: digest(source, key) for name, key in keys.items() if key}

    def get(self, target: str) -> tuple[int, TargetResult] | None:
        """The model's number of calls, and the target's result."""
        stored = self._cache.get(self._keys[target]) if target in self._keys else None
        if stored is None:
            return None
        calls, result = stored
        return calls, TargetResult(**{**result, "gaps": _gaps(result["gaps"]), "remarks": _gaps(result["remarks"])})

    def put(self, target: str, calls: int, result: TargetResult) -> None:
        if target in self._keys:
            self._cache.put(self._keys[target], [calls, asdict(result)])
