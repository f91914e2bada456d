"""The answers of an unfinished job, in the folder `OUTPUT.partial`. docs/formats.md describes its files."""

import json
import shutil
import struct
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import pyarrow as pa

from opcarve.errors import InputError
from opcarve.runtime.upgrade import check_format

FORMAT = 1
KIND = "opcarve-corpus-job"
SUFFIX = ".partial"

_JOB_FILE, _ANSWERS_FILE, _LOCK_FILE, _DRAFT_FILE = _FILES = "job.json", "answers", "lock", "draft"
_RECORD_HEADER = struct.Struct("<QI")
"""Each record starts with its length and its CRC-32, by which one that a crash has torn is known."""


def serialise(table: pa.Table) -> pa.Buffer:
    """Return a table as an Arrow IPC stream."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def deserialise(stream: bytes) -> pa.Table:
    """Return the table that `serialise` was given."""
    return pa.ipc.open_stream(stream).read_all()


class Journal:
    """A journal holds a record for each batch that has been answered, in order."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.draft = folder / _DRAFT_FILE
        """Where the output is written until it is whole. Each run writes it from its start."""
        self._answers = folder / _ANSWERS_FILE
        self.batch_count = self.row_count = 0

    def _records(self) -> Iterator[bytes]:
        size = self._answers.stat().st_size
        with self._answers.open("rb") as file:
            while len(header := file.read(_RECORD_HEADER.size)) == _RECORD_HEADER.size:
                length, checksum = _RECORD_HEADER.unpack(header)
                if not 0 < length <= size or zlib.crc32(record := file.read(length)) != checksum:
                    return
                yield record

    def _difference(self, job: Mapping[str, Any]) -> str | None:
        """Return what the stored job has that differs from this one's, or None if they are the same."""
        path = self.folder / _JOB_FILE
        try:
            stored = dict(json.loads(path.read_bytes()))
        except (OSError, TypeError, ValueError):
            return f"a damaged {_JOB_FILE}"
        if stored.get("format") != FORMAT:
            check_format(path, stored.get("format"), FORMAT)
        changed = next((key for key, value in job.items() if stored.get(key) != value), None)
        return changed and (f"other {changed}" if changed.endswith("s") else f"another {changed}")

    def start(self, job: Mapping[str, Any], overwrite: bool) -> None:
        """Take up the answers that are stored for this job. Those of another job are kept, unless `overwrite`."""
        self._answers.touch()
        if self._answers.stat().st_size and (difference := self._difference(job)):
            if not overwrite:
                raise InputError(
                    f"{self.folder} holds an unfinished job with {difference}; run that job's command again to "
                    "resume it, or give --overwrite to start anew"
                )
            self._answers.write_bytes(b"")
        intact_bytes = 0
        for record in self._records():
            intact_bytes += _RECORD_HEADER.size + len(record)
            self.batch_count += 1
            self.row_count += len(deserialise(record))
        with self._answers.open("r+b") as file:
            file.truncate(intact_bytes)
        if not intact_bytes:
            (self.folder / _JOB_FILE).write_text(json.dumps({"format": FORMAT, "kind": KIND, **job}), encoding="utf-8")

    def replay(self) -> Iterator[pa.Table]:
        """Yield the stored answers to each batch."""
        return map(deserialise, self._records())

    def append(self, answers: pa.Table) -> None:
        """Store the answers to the next batch."""
        record = serialise(answers)
        with self._answers.open("ab") as file:
            file.write(_RECORD_HEADER.pack(len(record), zlib.crc32(record)))
            file.write(record)
        self.batch_count += 1
        self.row_count += len(answers)

    @property
    def is_empty(self) -> bool:
        """Whether the folder holds no answers, to this job or to another."""
        return not self._answers.exists() or not self._answers.stat().st_size


@contextmanager
def open_journal(output: Path, job: Mapping[str, Any], overwrite: bool) -> Iterator[Journal]:
    """Yield the journal of the job that writes `output`. It is removed if the block succeeds, or has stored nothing."""
    folder = output.with_name(output.name + SUFFIX)
    if folder.exists() and (not folder.is_dir() or any(path.name not in _FILES for path in folder.iterdir())):
        raise InputError(f"{folder} is in the way, and is not a job of opcarve's; move it, or name another --output")
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / _LOCK_FILE)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"another process is writing {output}; wait for it, or name another --output") from None
    journal = Journal(folder)
    is_finished = False
    try:
        journal.start(job, overwrite)
        yield journal
        is_finished = True
    finally:
        journal.draft.unlink(missing_ok=True)
        if is_finished or journal.is_empty:
            shutil.rmtree(folder, ignore_errors=True)
        lock.release()
