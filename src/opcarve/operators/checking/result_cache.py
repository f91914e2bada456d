"""Caches whole results under the model's files, so that a repeated check imports neither torch nor any tool."""

import hashlib
import os
import platform
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from opcarve.capture.sources.hub import ADAPTER_CONFIG, commit_of, listing
from opcarve.common.cache import Cache, digest, source_digest, versions
from opcarve.common.paths import user_path
from opcarve.common.records.check import TargetResult
from opcarve.common.records.verdicts import Gap, Site, Verdict
from opcarve.operators.checking.settings import Settings
from opcarve.operators.plan import Handler, TakesArgument
from opcarve.operators.probe import Cacheable, RunsOnDevice


def target_key(handler: Handler, settings: Settings) -> str | None:
    """Return a key for all that the handler's verdicts depend on besides the model, or None if that is not known."""
    if not settings.cache or isinstance(handler, RunsOnDevice):  # A GPU may come or go.
        return None
    if isinstance(handler, Cacheable):
        identity = list(handler.identity())
    elif type(handler).__module__.startswith("opcarve.") and not isinstance(handler, TakesArgument):
        identity = []
    else:
        return None
    machine = platform.machine(), platform.node()  # Runtimes choose kernels by CPU, and a home folder may be shared.
    choices = settings.quick, settings.rtol, settings.atol
    return digest(handler.name, identity, source_digest(), versions("torch", "numpy"), machine, choices)


def _file_key(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _folder_key(folder: Path) -> str:
    files = {path.name: _file_key(path) for path in folder.iterdir() if path.is_file()}
    return digest(files, versions("transformers"))


def source_key(model: object) -> str | None:
    """Return a key for a model that files alone determine. A factory can do anything, so it has none."""
    if not isinstance(model, str | os.PathLike):
        return None
    text = os.fspath(model)
    path = user_path(text.removeprefix("hf:"))
    with suppress(Exception):  # Capturing the model reports whatever is wrong with it.
        if text == "demo":
            return text
        # An adapter's base may lie elsewhere, and change there.
        if (path / "config.json").is_file():
            return None if (path / ADAPTER_CONFIG).exists() else _folder_key(path)
        if text.startswith("hf:") and not path.is_dir():
            if ADAPTER_CONFIG in (listing(text.removeprefix("hf:")) or ()):
                return None
            return digest(text, commit_of(text.removeprefix("hf:")), versions("transformers"))
        if path.is_file():
            return _file_key(path)
    return None


def verdict_from_json(stored: Mapping[str, Any]) -> Verdict:
    """Return the verdict whose `asdict` went through JSON."""
    return Verdict(**{**stored, "into": tuple(stored["into"])})


def _gaps_from_json(stored: list[dict[str, Any]]) -> tuple[Gap, ...]:
    return tuple(Gap(**{**gap, "sites": tuple(Site(**site) for site in gap["sites"])}) for gap in stored)


class ResultCache:
    """The cache holds each target's result for the model whose key is `source`. Without a key it holds nothing."""

    def __init__(self, source: str | None, handlers: Mapping[str, Handler], settings: Settings) -> None:
        self._cache = Cache("checks")
        self._keys = {}
        for target, handler in handlers.items():
            if source and (tool_key := target_key(handler, settings)):
                self._keys[target] = digest(source, tool_key)

    def get(self, target: str) -> tuple[int, TargetResult] | None:
        """Return the model's number of calls and the target's result, if they are stored."""
        stored = self._cache.get(self._keys[target]) if target in self._keys else None
        if stored is None:
            return None
        call_count, fields = stored
        fields |= {"gaps": _gaps_from_json(fields["gaps"]), "remarks": _gaps_from_json(fields["remarks"])}
        return call_count, TargetResult(**fields)

    def put(self, target: str, call_count: int, result: TargetResult) -> None:
        """Store the target's result, unless the model or the target has no key."""
        if target in self._keys:
            self._cache.put(self._keys[target], [call_count, asdict(result)])
