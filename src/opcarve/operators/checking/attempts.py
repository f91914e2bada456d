"""Asking the worker: each question once, from the cache where it can be, with an abort or a hang as a verdict."""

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
from opcarve.operators.checking.prober import Description, Part, Prober, failure_at
from opcarve.operators.checking.result_cache import target_key
from opcarve.operators.checking.settings import DEFAULT_TIMEOUT, Settings
from opcarve.operators.plan import Handler
from opcarve.operators.vendors.reasons import tidy

log = logging.getLogger(__name__)

_TORCH_OWN = ("aten::", "prims::", "python::", "higher_order::")


class Attempts:
    def __init__(self, model: Captured, handlers: Mapping[str, Handler], settings: Settings, worker: ForkedWorker):
        self.model = model
        self.handlers = handlers
        self.settings = settings
        self.worker = worker
        self._cache = Cache("verdicts")
        self._known: dict[tuple[str, str], Verdict] = {}
        # What a custom operator computes or decomposes into can change while everything in the key stays the same.
        self.has_custom_operators = any(not call.op.startswith(_TORCH_OWN) for call in model.calls)

    def _prepare(self, method: str) -> Any:
        """Our own groundwork, which the time limit for tools does not shorten."""
        return self.worker.call(method, timeout=max(self.settings.timeout, DEFAULT_TIMEOUT))

    @cached_property
    def _model_key(self) -> str | None:
        """None if it cannot be made. That only keeps the verdicts out of the cache."""
        try:
            return cast(str, self._prepare("model_key"))
        except WorkerError as error:
            log.debug("the model's verdicts are not cached: %s", error)
            return None

    @cached_property
    def descriptions(self) -> Mapping[int, Description]:
        return cast(Mapping[int, Description], self._prepare("describe"))

    def _question(self, part: Part) -> tuple[str, bool]:
        """A key for what is asked, and whether the answer holds beyond this run."""
        if part.call is None:
            lasting = self._model_key is not None and not self.has_custom_operators
            return digest(self._model_key, part.without, part.no_grad), lasting
        op = self.model.calls[part.call].op
        lasting = op.startswith("aten::") or not self.has_custom_operators
        return digest(asdict(self.descriptions[part.call]), repr(part.rewrite)), lasting

    def verdict(self, target: str, part: Part) -> Verdict:
        question, lasting = self._question(part)
        if (target, question) not in self._known:
            tool = target_key(self.handlers[target], self.settings) if lasting else None
            if tool and (stored := self._cache.get(digest(tool, question))):
                verdict = Verdict(**{**stored, "into": tuple(stored["into"])})
            else:
                verdict = self._ask(target, part)
                if tool and verdict.status != "unknown":
                    self._cache.put(digest(tool, question), asdict(verdict))
            self._known[target, question] = verdict
        return self._known[target, question]

    def _ask(self, target: str, part: Part) -> Verdict:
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
    """The worker starts at the first question that the cache cannot answer."""
    with tempfile.TemporaryDirectory(prefix="opcarve-check-") as folder:
        prober = partial(Prober, model, handlers, settings, Path(folder))
        with ForkedWorker(prober, verbose=settings.verbose) as worker:
            yield Attempts(model, handlers, settings, worker)
