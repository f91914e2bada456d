"""This module prepares each runtime's artifact: the model, exported or compiled into the files that it loads."""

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
"""Raise this when a peer comes to prepare its artifact differently, so that kept artifacts are not reused."""
_RECORD_FILE = "artifact.json"
_KEY_LENGTH = 20


@dataclass(frozen=True)
class Artifact:
    """An artifact is the folder of one runtime's prepared model, with what preparing it cost."""

    folder: Path
    settings: str | None = None
    """This describes, in words, how the model was prepared."""
    reason: str | None = None
    """This says why the runtime cannot take the model, if it cannot."""
    seconds: float | None = None
    cpu_seconds: float | None = None
    reused: bool = False
    """This is true if an earlier run prepared the artifact, and measured the times."""

    def files(self) -> list[Path]:
        """Return the files that the runtime loads."""
        return [path for path in self.folder.rglob("*") if path.is_file() and path.name != _RECORD_FILE]


def _file_sizes(artifact: Artifact) -> dict[str, int]:
    return {str(path.relative_to(artifact.folder)): path.stat().st_size for path in artifact.files()}


def _cpu_seconds() -> float:
    """Return the CPU time of this process and of the compilers that it has run."""
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def _prepare(peer: Peer, captured: Captured, folder: Path, settings: Settings) -> Artifact:
    """Prepare an artifact and time it. A failure becomes the artifact's reason, unless it is the user's mistake."""
    started, cpu_started = time.perf_counter(), _cpu_seconds()
    try:
        description = peer.prepare(captured, folder, settings)
    except UnservedError as error:
        operators = ", ".join(dict.fromkeys(gap.op for gap in error.gaps))
        return Artifact(folder, reason=f"no native kernel for {operators}; `opcarve build` lists the calls")
    except Exception as error:
        if isinstance(error, InputError) and peer.name == OURS:
            raise
        log.debug("%s cannot take the model", peer.name, exc_info=True)
        return Artifact(folder, reason=reason_for(error))
    seconds, cpu_seconds = time.perf_counter() - started, _cpu_seconds() - cpu_started
    return Artifact(folder, description, seconds=seconds, cpu_seconds=cpu_seconds)


def _write_record(artifact: Artifact, model: str) -> None:
    record = {
        "format": FORMAT,
        "model": model,
        "settings": artifact.settings,
        "seconds": artifact.seconds,
        "cpu_seconds": artifact.cpu_seconds,
        "files": _file_sizes(artifact),
    }
    (artifact.folder / _RECORD_FILE).write_text(json.dumps(record, indent=2), encoding="utf-8")


def _read_kept(folder: Path) -> Artifact | None:
    """Return the artifact that an earlier run kept, unless it is missing, incomplete or of another format."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads((folder / _RECORD_FILE).read_bytes())
        artifact = Artifact(
            folder, record["settings"], seconds=record["seconds"], cpu_seconds=record["cpu_seconds"], reused=True
        )
        if record["format"] == FORMAT and record["files"] == _file_sizes(artifact):
            return artifact
    return None


class Artifacts:
    """This prepares each artifact of one model once, in `scratch`. Those in the folder `keep` outlive the run."""

    def __init__(self, captured: Captured, scratch: Path, keep: Path | None, *, verbose: bool = False) -> None:
        self._captured = captured
        self._scratch = scratch
        self._keep = keep
        self._verbose = verbose
        self._by_name: dict[str, Artifact] = {}

    @cached_property
    def _model_key(self) -> str:
        return model_key(self._captured)

    def get(self, peer: Peer, settings: Settings) -> Artifact:
        """Return a runtime's artifact for these settings, and prepare it if this is the first time."""
        name = f"{peer.name}-{peer.precision_for(settings.precision)}"
        if peer.compiles_for_threads:
            name += f"-{settings.threads}"
        if name not in self._by_name:
            self._by_name[name] = self._reuse_or_create(peer, settings, name)
        return self._by_name[name]

    def _reuse_or_create(self, peer: Peer, settings: Settings, name: str) -> Artifact:
        if not (self._keep and peer.keepable):
            return self._create(peer, settings, self._scratch / name)
        key = digest(FORMAT, self._model_key, versions(*peer.distributions), processor())
        folder = self._keep / f"{name}-{key[:_KEY_LENGTH]}"
        return _read_kept(folder) or self._create(peer, settings, folder)

    def _create(self, peer: Peer, settings: Settings, folder: Path) -> Artifact:
        """Prepare the artifact in a draft beside `folder`, which takes that name only once it is whole."""
        log.info("preparing the model for %s", peer.name)
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=folder.parent) as temporary:
            draft = Path(temporary, "artifact")
            draft.mkdir()
            job = partial(_prepare, peer, self._captured, draft, settings)
            try:
                artifact = run_forked(job, self._scratch, settings.threads, verbose=self._verbose)
            except WorkerError as error:
                artifact = Artifact(draft, reason=str(error))
            if artifact.reason is None:
                _write_record(artifact, self._captured.label)
                if kept := _read_kept(folder):  # Another run has kept the same one meanwhile, and may be using it.
                    return kept
                shutil.rmtree(folder, ignore_errors=True)
                draft.rename(folder)
        return dataclasses.replace(artifact, folder=folder)
