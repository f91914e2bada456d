"""Each runtime's prepared model, with the time that preparing it took."""

import dataclasses
import json
import logging
import os
import shutil
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from opcarve.benchmarking.forked import run_forked
from opcarve.benchmarking.machine import processor
from opcarve.benchmarking.peer import Peer, Settings
from opcarve.capture.fingerprint import model_key
from opcarve.capture.model import Captured
from opcarve.common.cache import digest, versions
from opcarve.common.records.bench import OURS
from opcarve.common.worker import WorkerError
from opcarve.errors import InputError, UnservedError
from opcarve.operators.vendors.reasons import reason_for

log = logging.getLogger(__name__)

FORMAT = 1
"""Raise it when a peer comes to prepare its artifact differently, so that kept ones are not taken for new."""
_RECORD = "artifact.json"


@dataclass(frozen=True)
class Artifact:
    folder: Path
    settings: str | None = None
    reason: str | None = None
    """Why the runtime cannot take the model."""
    seconds: float | None = None
    cpu_seconds: float | None = None
    reused: bool = False

    def files(self) -> list[Path]:
        return [path for path in self.folder.rglob("*") if path.is_file() and path.name != _RECORD]


def _sizes(artifact: Artifact) -> dict[str, int]:
    return {str(path.relative_to(artifact.folder)): path.stat().st_size for path in artifact.files()}


def _prepare(peer: Peer, captured: Captured, folder: Path, settings: Settings) -> Artifact:
    started, cpu_started = time.perf_counter(), sum(os.times()[:4])
    try:
        words = peer.prepare(captured, folder, settings)
    except UnservedError as error:
        operators = ", ".join(dict.fromkeys(gap.op for gap in error.gaps))
        return Artifact(folder, reason=f"no native kernel for {operators}; `opcarve build` lists the calls")
    except Exception as error:
        if isinstance(error, InputError) and peer.name == OURS:
            raise
        log.debug("%s cannot take the model", peer.name, exc_info=True)
        return Artifact(folder, reason=reason_for(error))
    return Artifact(folder, words, None, time.perf_counter() - started, sum(os.times()[:4]) - cpu_started)


def _read(folder: Path) -> Artifact | None:
    """The artifact that an earlier run kept, unless it is missing, incomplete or of another format."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads((folder / _RECORD).read_bytes())
        artifact = Artifact(folder, record["settings"], None, record["seconds"], record["cpu_seconds"], reused=True)
        if record["format"] == FORMAT and record["files"] == _sizes(artifact):
            return artifact
    return None


class Artifacts:
    """Prepares each artifact of one model once. With `keep`, the peers' artifacts outlive the run."""

    def __init__(self, captured: Captured, scratch: Path, keep: Path | None, *, verbose: bool = False) -> None:
        self._captured, self._scratch, self._keep, self._verbose = captured, scratch, keep, verbose
        self._made: dict[str, Artifact] = {}

    @cached_property
    def _model_key(self) -> str:
        return model_key(self._captured)

    def get(self, peer: Peer, settings: Settings) -> Artifact:
        precision = peer.precision_for(settings.precision)
        name = f"{peer.name}-{precision}" + (f"-{settings.threads}" if peer.compiles_for_threads else "")
        if name not in self._made:
            if self._keep and peer.keepable:
                key = digest(FORMAT, self._model_key, versions(*peer.distributions), processor())
                folder = self._keep / f"{name}-{key[:20]}"
                self._made[name] = _read(folder) or self._make(peer, settings, folder)
            else:
                self._made[name] = self._make(peer, settings, self._scratch / name)
        return self._made[name]

    def _make(self, peer: Peer, settings: Settings, folder: Path) -> Artifact:
        log.info("preparing %s", peer.name)
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=folder.parent) as place:
            draft = Path(place, "artifact")
            draft.mkdir()
            job = partial(_prepare, peer, self._captured, draft, settings)
            try:
                artifact = run_forked(job, self._scratch, settings.threads, verbose=self._verbose)
            except WorkerError as error:
                artifact = Artifact(draft, reason=str(error))
            if artifact.reason is None:
                record = {
                    "format": FORMAT,
                    "model": self._captured.label,
                    "settings": artifact.settings,
                    "seconds": artifact.seconds,
                    "cpu_seconds": artifact.cpu_seconds,
                    "files": _sizes(artifact),
                }
                (draft / _RECORD).write_text(json.dumps(record, indent=2), encoding="utf-8")
                if other := _read(folder):  # Another run kept the same one meanwhile, and may be using it.
                    return other
                shutil.rmtree(folder, ignore_errors=True)
                draft.rename(folder)
        return dataclasses.replace(artifact, folder=folder)
