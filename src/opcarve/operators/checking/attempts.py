"""Sends attempts to the worker: each once, unless the cache has its verdict. An abort or a hang is a verdict too."""

import logging
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

from opcarve.capture.model import Captured
from opcarve.common.cache import Cache, digest
from opcarve.common.records.verdicts import Stage, Verdict
from opcarve.common.worker import ForkedWorker, WorkerError
from opcarve.operators.checking.prober import CallFingerprint, Part, Prober, failure_at
from opcarve.operators.checking.result_cache import target_key, verdict_from_json
from opcarve.operators.checking.settings import DEFAULT_TIMEOUT, Settings
from opcarve.operators.plan import Handler
from opcarve.operators.vendors.reasons import tidy

log = logging.getLogger(__name__)

_TORCH_NAMESPACES = ("aten::", "prims::", "python::", "higher_order::")


class Attempts:
    """`Attempts` gives any target's verdict on any part of one model, and remembers it."""

    def __init__(self, model: Captured, handlers: Mapping[str, Handler], settings: Settings, worker: ForkedWorker):
        self.model = model
        self.handlers = handlers
        self.settings = settings
        self.worker = worker
        # What a custom operator computes or decomposes into can change while everything in the key stays the same.
        self.has_custom_operators = any(not call.op.startswith(_TORCH_NAMESPACES) for call in model.calls)
        self._cache = Cache("verdicts")
        self._verdicts: dict[tuple[str, str], Verdict] = {}

    def _prepare(self, method: str) -> Any:
        """Run opcarve's own groundwork in the worker. A short time limit for the tools does not apply to it."""
        return self.worker.call(method, timeout=max(self.settings.timeout, DEFAULT_TIMEOUT))

    @cached_property
    def _model_key(self) -> str | None:
        """Return the model's cache key. If none can be made, its verdicts only stay out of the cache."""
        try:
            return cast(str, self._prepare("model_key"))
        except WorkerError as error:
            log.debug("the model's verdicts are not cached: %s", error)
            return None

    @cached_property
    def fingerprints(self) -> Mapping[int, CallFingerprint]:
        """Return the fingerprint of each call that can be tried alone, by its index in the model."""
        return cast(Mapping[int, CallFingerprint], self._prepare("fingerprints"))

    def _part_key(self, part: Part) -> str:
        if part.call is None:
            return digest(self._model_key, part.without, part.no_grad)
        return digest(asdict(self.fingerprints[part.call]), repr(part.rewrite))

    def _is_cacheable(self, part: Part) -> bool:
        """Return whether a verdict on the part holds beyond this run."""
        if part.call is None:
            return self._model_key is not None and not self.has_custom_operators
        return self.model.calls[part.call].op.startswith("aten::") or not self.has_custom_operators

    def verdict(self, target: str, part: Part) -> Verdict:
        """Return the verdict of the target's real tool on the part."""
        part_key = self._part_key(part)
        if (target, part_key) not in self._verdicts:
            self._verdicts[target, part_key] = self._through_cache(target, part, part_key)
        return self._verdicts[target, part_key]

    def _through_cache(self, target: str, part: Part, part_key: str) -> Verdict:
        tool_key = target_key(self.handlers[target], self.settings) if self._is_cacheable(part) else None
        if tool_key is None:
            return self._attempt(target, part)
        key = digest(tool_key, part_key)
        if stored := self._cache.get(key):
            return verdict_from_json(stored)
        verdict = self._attempt(target, part)
        if verdict.status != "unknown":
            self._cache.put(key, asdict(verdict))
        return verdict

    def _attempt(self, target: str, part: Part) -> Verdict:
        try:
            return cast(Verdict, self.worker.call("attempt", target, part, timeout=self.settings.timeout))
        except WorkerError as error:
            stage = cast(Stage, self.worker.step or "convert")
            if error.kind == "timeout":
                return Verdict("unknown", reason=f"{error}; --timeout raises the limit", stage=stage)
            # SIGKILL comes from outside, most often for want of memory, and says nothing of the tool.
            if error.kind == "raised" or self.worker.step is None or "SIGKILL" in str(error):
                return Verdict("unknown", reason=tidy(str(error)), stage=stage)
            return failure_at(stage, tidy(str(error)))
        finally:
            if part.is_whole:  # The tool has left its marks on the worker's copy of the model.
                self.worker.close()


@contextmanager
def attempts_on(model: Captured, handlers: Mapping[str, Handler], settings: Settings) -> Iterator[Attempts]:
    """Open the attempts on a model. The worker is forked at the first one that the cache cannot answer."""
    with tempfile.TemporaryDirectory(prefix="opcarve-check-") as folder:
        make_prober = partial(Prober, model, handlers, settings, Path(folder))
        with ForkedWorker(make_prober, verbose=settings.verbose) as worker:
            yield Attempts(model, handlers, settings, worker)
